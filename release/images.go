package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

// standIns are the names under which the sidecar does the job of one of upstream's.
func standIns() []string {
	return []string{
		"csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter", "csi-external-health-monitor-controller", "livenessprobe",
	}
}

// build is the one layer that all images of an architecture share.
type build struct {
	architecture string
	layer        v1.Layer
}

func (r *release) addImages() error {
	programs, _ := filepath.Glob(built + "/sidecar*_linux_*/outrigger") // the pattern is well formed
	if len(programs) == 0 {
		return errors.New("GoReleaser has built no sidecar; run `make release`")
	}
	var builds []build
	for _, program := range programs {
		layer, err := r.layer(program)
		if err != nil {
			return err
		}
		builds = append(builds, build{strings.Split(filepath.Base(filepath.Dir(program)), "_")[2], layer})
	}
	err := r.addImage("outrigger", v1.Config{Entrypoint: []string{"/outrigger"}, User: "65532:65532"}, builds)
	for _, program := range standIns() {
		// Upstream's images run as root, and an operator may not let you say otherwise.
		err = errors.Join(err, r.addImage("outrigger-"+program, v1.Config{Entrypoint: []string{"/" + program}, User: "0"}, builds))
	}
	return err
}

func (r *release) layer(program string) (v1.Layer, error) {
	content, err := os.ReadFile(program)
	if err != nil {
		return nil, err
	}
	var files bytes.Buffer
	archive := tar.NewWriter(&files)
	err = r.addFile(archive, "outrigger", 0o755, content)
	for _, name := range standIns() {
		link := &tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: "outrigger", Mode: 0o777, ModTime: r.date}
		err = errors.Join(err, archive.WriteHeader(link))
	}
	if err := errors.Join(err, archive.Close()); err != nil {
		return nil, err
	}
	open := func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(files.Bytes())), nil }
	return tarball.LayerFromOpener(open, tarball.WithMediaType(types.OCILayer), tarball.WithCompressedCaching, tarball.WithCompressionLevel(6))
}

func (r *release) addFile(archive *tar.Writer, name string, mode int64, content []byte) error {
	if err := archive.WriteHeader(&tar.Header{Name: name, Mode: mode, Size: int64(len(content)), ModTime: r.date}); err != nil {
		return err
	}
	_, err := archive.Write(content)
	return err
}

func (r *release) addImage(name string, config v1.Config, builds []build) error {
	config.Labels = map[string]string{
		"org.opencontainers.image.title":   name,
		"org.opencontainers.image.source":  "https://github.com/csi-outrigger/outrigger",
		"org.opencontainers.image.version": r.version,
	}
	var index v1.ImageIndex = empty.Index
	for _, b := range builds {
		base := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
		file := &v1.ConfigFile{OS: "linux", Architecture: b.architecture, Created: v1.Time{Time: r.date}, Config: config}
		file.RootFS.Type = "layers"
		image, err := mutate.ConfigFile(base, file)
		if err == nil {
			image, err = mutate.AppendLayers(image, b.layer)
		}
		if err != nil {
			return fmt.Errorf("image %s: %w", name, err)
		}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: file.Platform()}})
	}
	archive, err := r.archive(index, r.registry+"/"+name+":"+r.version)
	r.files[name+"_"+r.version+".oci.tar"] = archive
	return err
}

// archive returns an OCI layout as a tar file.
func (r *release) archive(index v1.ImageIndex, reference string) ([]byte, error) {
	dir, err := os.MkdirTemp("", "outrigger-image-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	names := map[string]string{"org.opencontainers.image.ref.name": r.version, "io.containerd.image.name": reference}
	named := mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: index, Descriptor: v1.Descriptor{Annotations: names}})
	if _, err := layout.Write(dir, named); err != nil {
		return nil, err
	}
	var out bytes.Buffer
	archive, files := tar.NewWriter(&out), os.DirFS(dir)
	err = fs.WalkDir(files, ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := fs.ReadFile(files, name)
		return errors.Join(err, r.addFile(archive, name, 0o644, content))
	})
	err = errors.Join(err, archive.Close())
	return out.Bytes(), err
}
