package tools

import (
	"archive/tar"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"
)

const (
	maxChecksums = 1 << 20
	maxProgram   = 1 << 30
	// maxSilence ends a download that has stalled, however long a slow one may take.
	maxSilence = time.Minute
)

// download puts a release into Bin. Nothing is unpacked before its checksum has been verified.
func (f Finder) download(ctx context.Context, tool Tool) error {
	if tool.URL == "" {
		return errNotThisWay
	}
	var sums strings.Builder
	if err := f.fetch(ctx, tool.ChecksumURL, &sums, maxChecksums); err != nil {
		return err
	}
	want, err := checksumOf(path.Base(tool.URL), sums.String())
	if err != nil {
		return fmt.Errorf("%s: %w", tool.ChecksumURL, err)
	}

	scratch := filepath.Join(f.Bin(), ".download")
	defer os.RemoveAll(scratch)
	if err := os.MkdirAll(scratch, 0o755); err != nil {
		return err
	}
	release, err := os.Create(filepath.Join(scratch, "release"))
	if err != nil {
		return err
	}
	defer release.Close()
	fmt.Fprintf(f.Progress, "Downloading %s\n", tool.URL)
	hash := sha256.New()
	if err := f.fetch(ctx, tool.URL, io.MultiWriter(release, hash), maxProgram); err != nil {
		return err
	}
	if got := hex.EncodeToString(hash.Sum(nil)); got != want {
		return fmt.Errorf("%s has the checksum %s, but its makers give %s", tool.URL, got, want)
	}

	if _, err := release.Seek(0, io.SeekStart); err != nil {
		return err
	}
	var program io.Reader = release
	if strings.HasSuffix(tool.URL, ".tar.gz") {
		if program, err = member(release, tool.program()); err != nil {
			return fmt.Errorf("unpack %s: %w", tool.URL, err)
		}
	}
	out, err := os.OpenFile(filepath.Join(scratch, "program"), os.O_CREATE|os.O_WRONLY|os.O_TRUNC, 0o755)
	if err != nil {
		return err
	}
	_, err = io.Copy(out, program)
	if err := errors.Join(err, out.Close()); err != nil {
		return fmt.Errorf("save %s: %w", tool.Name, err)
	}
	return os.Rename(out.Name(), filepath.Join(f.Bin(), tool.Name))
}

func (f Finder) fetch(ctx context.Context, url string, to io.Writer, limit int64) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stalled := time.AfterFunc(maxSilence, func() { cancel(fmt.Errorf("no progress for %s", maxSilence)) })
	defer stalled.Stop()

	request, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return err
	}
	reply, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK {
		return fmt.Errorf("get %s: %s", url, reply.Status)
	}
	for done, reported := int64(0), time.Now(); ; stalled.Reset(maxSilence) {
		n, err := io.CopyN(to, reply.Body, 256<<10)
		switch done += n; {
		case done > limit:
			return fmt.Errorf("%s is larger than %d MiB", url, limit>>20)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return fmt.Errorf("get %s: %w", url, err)
		case time.Since(reported) > 2*time.Second:
			fmt.Fprintf(f.Progress, "  %d MiB so far\n", done>>20)
			reported = time.Now()
		}
	}
}

// checksumOf reads a lone checksum, or a file's line of sha256sum's output.
func checksumOf(file, sums string) (string, error) {
	for line := range strings.Lines(sums) {
		fields := strings.Fields(line)
		if len(fields) == 0 || len(fields[0]) != 2*sha256.Size {
			continue
		}
		if len(fields) == 1 || path.Base(strings.TrimPrefix(fields[1], "*")) == file {
			return strings.ToLower(fields[0]), nil
		}
	}
	return "", fmt.Errorf("it has no checksum for %s", file)
}

// member finds a file by its base name in a .tar.gz.
func member(archive io.Reader, name string) (io.Reader, error) {
	unzipped, err := gzip.NewReader(archive)
	if err != nil {
		return nil, err
	}
	for files := tar.NewReader(unzipped); ; {
		header, err := files.Next()
		if errors.Is(err, io.EOF) {
			return nil, fmt.Errorf("it holds no %s", name)
		} else if err != nil {
			return nil, err
		}
		if header.Typeflag == tar.TypeReg && path.Base(header.Name) == name {
			return files, nil
		}
	}
}
