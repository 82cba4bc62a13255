//go:build release

// Package release_test installs from the files that `make release` has put into dist/, and from nothing else of the checkout.
package release_test

import (
	"crypto/sha256"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/CycloneDX/cyclonedx-go"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	appsv1 "k8s.io/api/apps/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

var cluster = harness.Share(harness.Options{})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

// user has a copy of the release's files.
type user struct {
	*harness.Scenario
	version, registry string
}

func newUser(t *testing.T) user {
	u := user{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapPublish}), os.Getenv("VERSION"), os.Getenv("REGISTRY")}
	if u.version == "" {
		t.Fatal("run `make test-release VERSION=v0.2.0`")
	}
	u.Must(os.CopyFS(u.Dir+"/dist", os.DirFS("../../dist")))
	return u
}

func (u user) file(name string) string { return filepath.Join(u.Dir, "dist", name) }

func (u user) run(program string, args ...string) string {
	u.T.Helper()
	cmd := u.Command(program, args...)
	cmd.Dir = u.Dir + "/dist"
	return u.Output(cmd)
}

func (u user) unpack(archive string) (dir string) {
	dir, err := os.MkdirTemp(u.Dir, "unpacked")
	u.Must(err)
	u.run("tar", "-xf", archive, "-C", dir)
	return dir
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// image returns the configuration of one architecture's image, and the path of its one layer.
func (u user) image(name, architecture string) (config v1.Config, layer string) {
	dir := u.unpack(u.file(name + "_" + u.version + ".oci.tar"))
	top := must(layout.ImageIndexFromPath(dir))
	named := must(top.IndexManifest()).Manifests[0]
	if got, want := named.Annotations["io.containerd.image.name"], u.registry+"/"+name+":"+u.version; got != want {
		u.T.Errorf("the image is named %s, want %s", got, want)
	}
	index := must(top.ImageIndex(named.Digest))
	for _, entry := range must(index.IndexManifest()).Manifests {
		image := must(index.Image(entry.Digest))
		if layers := must(image.Manifest()).Layers; entry.Platform.Architecture == architecture && len(layers) == 1 {
			return must(image.ConfigFile()).Config, filepath.Join(dir, "blobs/sha256", layers[0].Digest.Hex)
		}
	}
	u.T.Fatalf("%s has no image of one layer for %s", name, architecture)
	return config, ""
}

func (u user) serves(options harness.SidecarOptions) {
	sidecar := u.NewSidecar(options).Start()
	u.Lifecycle(u.Class("fast"), u.Node("n1", ""))
	if lines := sidecar.LogLines("ermission"); len(lines) > 0 {
		u.T.Errorf("the sidecar lacks permissions: %v", lines)
	}
}

func TestTheChartAndTheImageServeAVolume(t *testing.T) {
	u := newUser(t)
	u.run("helm", "install", "x", "outrigger-"+u.version[1:]+".tgz", "--set", "driver.name="+u.DriverName+",driver.image=example.com/driver:1")
	deployment := &appsv1.Deployment{ObjectMeta: u.Meta("x-outrigger")}
	u.WaitExists(deployment)
	pod := deployment.Spec.Template.Spec
	for _, c := range pod.Containers {
		if want := u.registry + "/outrigger:" + u.version; c.Name == "outrigger" && c.Image != want {
			t.Errorf("the chart's image is %s, want %s", c.Image, want)
		}
	}
	config, layer := u.image("outrigger", runtime.GOARCH)
	program := u.unpack(layer) + config.Entrypoint[0]
	if got := u.run(program, "--version"); got != "outrigger "+u.version+"\n" || config.User != "65532:65532" {
		t.Errorf("the image is %q, with the user %s", got, config.User)
	}
	args := []string{"--leader-election", "--journal=required"}
	u.serves(harness.SidecarOptions{Binary: program, Account: pod.ServiceAccountName, Args: args})
}

func TestEachStandInHasUpstreamsEntryPointAndUserAndTheOneLayer(t *testing.T) {
	u := newUser(t)
	for architecture, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		_, shared := u.image("outrigger", architecture)
		root := u.unpack(shared)
		for _, name := range []string{
			"csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter", "csi-external-health-monitor-controller", "livenessprobe",
		} {
			config, layer := u.image("outrigger-"+name, architecture)
			if !slices.Equal(config.Entrypoint, []string{"/" + name}) || config.User != "0" || filepath.Base(layer) != filepath.Base(shared) {
				t.Errorf("%s for %s has %+v and the layer %s", name, architecture, config, layer)
			}
			if program := must(elf.Open(root + "/" + name)); program.Machine != machine {
				t.Errorf("%s for %s is built for %s", name, architecture, program.Machine)
			}
		}
	}
}

func TestKrewFindsEachPluginAndThePluginNamesTheReleasesImage(t *testing.T) {
	u := newUser(t)
	var krew struct {
		Spec struct {
			Version   string
			Platforms []struct{ URI, SHA256, Bin string }
		}
	}
	u.Must(yaml.Unmarshal(must(os.ReadFile(u.file("outrigger.yaml"))), &krew))
	if krew.Spec.Version != u.version || len(krew.Spec.Platforms) != 5 {
		t.Errorf("the manifest has %+v", krew.Spec)
	}
	for _, platform := range krew.Spec.Platforms {
		if sum := fmt.Sprintf("%x", sha256.Sum256(must(os.ReadFile(u.file(filepath.Base(platform.URI)))))); sum != platform.SHA256 {
			t.Errorf("%s has the checksum %s, and the manifest says %s", platform.URI, sum, platform.SHA256)
		}
	}
	dir := u.unpack(u.file(fmt.Sprintf("kubectl-outrigger_%s_linux_%s.tar.gz", u.version, runtime.GOARCH)))
	migrate := u.Command(dir+"/kubectl-outrigger", "migrate")
	migrate.Stdin = strings.NewReader("{kind: Pod, spec: {containers: [{name: a, image: csi-attacher}]}}")
	if got := u.Output(migrate); !strings.Contains(got, u.registry+"/outrigger:"+u.version) {
		t.Errorf("the plugin printed:\n%s", got)
	}
	u.run("helm", "plugin", "install", dir+"/helm-plugin")
}

func TestTheChecksumsAndTheSBOMDescribeTheFiles(t *testing.T) {
	u := newUser(t)
	const images, plugins, others = 6, 5, 3
	if checked := u.run("sha256sum", "--check", "--strict", "checksums.txt"); strings.Count(checked, ": OK") != images+plugins+others {
		t.Errorf("checked were:\n%s", checked)
	}
	var bom cyclonedx.BOM
	u.Must(cyclonedx.NewBOMDecoder(must(os.Open(u.file("outrigger_"+u.version+".cdx.json"))), cyclonedx.BOMFileFormatJSON).Decode(&bom))
	for _, module := range []string{"k8s.io/client-go", "github.com/spf13/cobra", "stdlib"} {
		if !slices.ContainsFunc(*bom.Components, func(c cyclonedx.Component) bool { return c.Name == module && c.Version != "" }) {
			t.Errorf("the SBOM lacks %s", module)
		}
	}
}

func TestGoInstallFromAGitURLGivesProgramsThatServeAVolume(t *testing.T) {
	u := newUser(t)
	const module = "github.com/csi-outrigger/outrigger"
	root := must(tools.Root())
	commit := strings.TrimSpace(u.Output(exec.Command("git", "rev-parse", "HEAD")))
	modules := strings.TrimSpace(u.Output(exec.Command("go", "env", "GOMODCACHE")))
	install := exec.Command("go", "install", "-trimpath", "-modcacherw", module+"/cmd/...@"+commit)
	install.Dir = u.Dir
	install.Env = append(os.Environ(), "GOBIN="+u.Dir+"/bin", "GOMODCACHE="+u.Dir+"/modules", "GOPROXY=file://"+modules+"/cache/download",
		"GOPRIVATE="+module, "GONOPROXY="+module, "GOSUMDB=off", "GIT_ALLOW_PROTOCOL=file",
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://"+root+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+module)
	u.Output(install)
	u.serves(harness.SidecarOptions{Binary: u.Dir + "/bin/outrigger"})
	u.run(u.Dir+"/bin/kubectl-outrigger", "status", u.DriverName)
}
