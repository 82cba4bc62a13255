package tools_test

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// finder knows one program, "widget", whose release is the file named on a local server.
// PATH is the empty folder that it returns.
func finder(t *testing.T, release string, files map[string]string) (f tools.Finder, path string) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if content, ok := files[r.URL.Path[1:]]; ok {
			_, _ = io.WriteString(w, content)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	path = t.TempDir()
	t.Setenv("PATH", path)
	return tools.Finder{Cache: t.TempDir(), Progress: &bytes.Buffer{}, Catalog: []tools.Tool{
		{Name: "widget", Version: "1.2", Conda: "widgets=1.2", URL: server.URL + "/" + release, ChecksumURL: server.URL + "/sums"},
	}}, path
}

func sum(content string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(content))) }

func archive(t *testing.T, name, content string) string {
	var out bytes.Buffer
	zipped := gzip.NewWriter(&out)
	files := tar.NewWriter(zipped)
	headerErr := files.WriteHeader(&tar.Header{Name: name, Size: int64(len(content))})
	_, err := io.WriteString(files, content)
	if err := errors.Join(headerErr, err, files.Close(), zipped.Close()); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func program(t *testing.T, dir, name, content string) {
	if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o755); err != nil {
		t.Fatal(err)
	}
}

func expectWidget(t *testing.T, f tools.Finder, want string) {
	t.Helper()
	path, err := f.Find(t.Context(), "widget")
	if err != nil {
		t.Fatal(err)
	}
	if got, err := os.ReadFile(path); err != nil || string(got) != want {
		t.Fatalf("%s holds %q (%v), want %q", path, got, err, want)
	}
}

func TestKubeBinBeatsPathWhichBeatsTheCache(t *testing.T) {
	f, path := finder(t, "widget", map[string]string{"widget": "downloaded", "sums": sum("downloaded")})
	f.KubeBin = t.TempDir()
	expectWidget(t, f, "downloaded")
	program(t, path, "widget", "on the path")
	expectWidget(t, f, "on the path")
	program(t, f.KubeBin, "widget", "chosen")
	expectWidget(t, f, "chosen")
}

func TestAReleaseIsUnpackedAndDownloadedOnlyOnce(t *testing.T) {
	packed := archive(t, "widget-1.2/widget", "unpacked")
	f, _ := finder(t, "w.tar.gz", map[string]string{"w.tar.gz": packed, "sums": sum("x") + "  other.tar.gz\n" + sum(packed) + "  w.tar.gz\n"})
	expectWidget(t, f, "unpacked")
	expectWidget(t, f, "unpacked")
	if progress := fmt.Sprint(f.Progress); strings.Count(progress, "Downloading") != 1 {
		t.Fatalf("want one download, got:\n%s", progress)
	}
}

func TestABadReleaseInstallsNothingAndSaysHowToProceed(t *testing.T) {
	other := archive(t, "gadget", "x")
	for want, files := range map[string]map[string]string{
		"but its makers give": {"w.tar.gz": "changed", "sums": sum("original")},
		"no checksum for":     {"w.tar.gz": "x", "sums": sum("x") + "  other.tar.gz"},
		"404 Not Found":       {"sums": sum("x")},
		"holds no widget":     {"w.tar.gz": other, "sums": sum(other)},
		"larger than 1 MiB":   {"sums": strings.Repeat("x", 2<<20)},
	} {
		t.Run(want, func(t *testing.T) {
			f, _ := finder(t, "w.tar.gz", files)
			_, err := f.Find(t.Context(), "widget")
			if err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "KUBE_BIN") {
				t.Fatalf("got %v", err)
			}
			if left, err := os.ReadDir(f.Bin()); err != nil || len(left) > 0 {
				t.Fatalf("the cache holds %v (%v)", left, err)
			}
		})
	}
}

func TestACondaClientIsPreferredAndItsFailureFallsBackOnTheRelease(t *testing.T) {
	const works = `#!/bin/sh
/bin/mkdir -p "$5/bin" && printf %s "$8 $9" > "$5/bin/widget" && /bin/chmod +x "$5/bin/widget"`
	for want, client := range map[string]string{"conda-forge widgets=1.2": works, "downloaded": "#!/bin/sh\nexit 1"} {
		t.Run(want, func(t *testing.T) {
			f, path := finder(t, "widget", map[string]string{"widget": "downloaded", "sums": sum("downloaded")})
			program(t, path, "mamba", client)
			expectWidget(t, f, want)
		})
	}
}

func TestAnExactVersionIsNeverTakenFromPath(t *testing.T) {
	f, path := finder(t, "widget", map[string]string{"widget": "downloaded", "sums": sum("downloaded")})
	f.Catalog[0].Exact = true
	program(t, path, "widget", "of any version")
	expectWidget(t, f, "downloaded")
}

func TestAProgramWithoutABinaryIsBuiltFromItsModule(t *testing.T) {
	withGo := os.Getenv("PATH")
	f, _ := finder(t, "widget", nil)
	t.Setenv("PATH", withGo)
	f.Modules = t.TempDir()
	f.Catalog[0].Conda = ""
	f.Catalog[0].Source = tools.Source{Module: ".", Package: "widget", LinkerFlags: "-X main.version=1.2"}
	program(t, f.Modules, "go.mod", "module widget")
	program(t, f.Modules, "main.go", "package main; var version string; func main() { print(version) }")

	built, err := f.Find(t.Context(), "widget")
	if err != nil {
		t.Fatal(err)
	}
	if out, err := exec.CommandContext(t.Context(), built).CombinedOutput(); err != nil || string(out) != "1.2" {
		t.Fatalf("it printed %q (%v), want its version", out, err)
	}
}

func TestTheModulesBuildTheReleasesThatTheCatalogNames(t *testing.T) {
	for module, requirement := range map[string]string{
		"etcd":       "go.etcd.io/etcd/server/v3 v" + tools.Etcd + " ",
		"kubernetes": "k8s.io/kubernetes v" + tools.NewestKubernetes + "\n",
	} {
		goMod, err := os.ReadFile(filepath.Join("../../programs", module, "go.mod"))
		if err != nil || !bytes.Contains(goMod, []byte(requirement)) {
			t.Errorf("test/programs/%s does not require %s(%v)", module, requirement, err)
		}
	}
}
