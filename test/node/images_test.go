//go:build node

package node

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// No registry is reachable, so every image is built here.
const (
	busyboxImage = "localhost/busybox:test"
	pauseImage   = "localhost/pause:test"
	driverImage  = "localhost/testdriver:test"
	goImage      = "localhost/golang:test"
	sidecarRepo  = "localhost/outrigger"
	sidecarTag   = "v0.0.0-rc.0"
	// releasedImage is the archive of sidecarRepo that `make test-node` builds. The pods run that one.
	releasedImage   = repository + "/dist/outrigger_" + sidecarTag + ".oci.tar"
	dockerfileImage = "localhost/from-dockerfile:test"
)

// builder runs buildah with its state in a scenario's folder.
type builder struct{ s *harness.Scenario }

func (b builder) buildah(command string, args ...string) string {
	b.s.T.Helper()
	cmd := exec.CommandContext(b.s.Ctx, "buildah", append([]string{
		"--root=" + b.s.Dir + "/images", "--runroot=/run/buildah", "--storage-driver=vfs", "--cgroup-manager=cgroupfs", command}, args...)...)
	return strings.TrimSpace(b.s.Output(cmd))
}

// policy lets buildah use unsigned images, on a machine where it is not installed.
func (b builder) policy() string {
	return "--signature-policy=" + write(b.s, "policy.json", `{"default": [{"type": "insecureAcceptAnything"}]}`)
}

func (b builder) build(image, context string, args ...string) {
	b.s.T.Helper()
	b.buildah(
		"build",
		append(append([]string{b.policy(), "--pull-never", "--runtime=runc", "--network=host", "--tag=" + image}, args...), context)...)
}

func (b builder) buildFrom(image, dockerfile string) {
	b.s.T.Helper()
	b.build(image, b.s.Dir+"/context", "--file="+write(b.s, "context/Dockerfile", dockerfile))
}

// include puts a program where the next Dockerfile can copy it from.
func (b builder) include(program string) {
	b.s.T.Helper()
	b.s.Must(os.MkdirAll(b.s.Dir+"/context", 0o755))
	b.s.Must(copyFile(program, filepath.Join(b.s.Dir, "context", filepath.Base(program)), 0o755))
}

// buildBusybox builds busyboxImage and pauseImage.
func (b builder) buildBusybox() {
	busybox, err := exec.LookPath("busybox")
	b.s.Must(err)
	b.include(busybox)
	b.buildFrom(busyboxImage, `FROM scratch
COPY busybox /bin/busybox
RUN ["/bin/busybox", "--install", "-s", "/bin"]
RUN mkdir -m 1777 /tmp`)
	b.buildFrom(pauseImage, "FROM "+busyboxImage+"\nENTRYPOINT [\"sleep\", \"86400\"]")
}

// buildImages builds the sidecar's image from the repository's Dockerfile, and the others from static programs.
func (b builder) buildImages() {
	b.buildBusybox()
	b.s.Output(exec.CommandContext(b.s.Ctx, "go", "build", "-buildvcs=false", "-o", b.s.Dir+"/context", repository+"/test/cmd/testdriver"))
	b.buildFrom(driverImage, "FROM scratch\nCOPY testdriver /\nENTRYPOINT [\"/testdriver\"]")

	// The stand-in for the golang image is this machine's toolchain and caches. They keep their
	// paths, and -trimpath is left out, so that the build cache serves the dependencies.
	dockerfile := fmt.Sprintf("FROM %s\nENV PATH=%s/bin:/bin GOPROXY=off GOTOOLCHAIN=local", busyboxImage, os.Getenv("GOROOT"))
	args := []string{"--build-arg=BUILD_IMAGE=" + goImage, "--build-arg=VERSION=" + sidecarTag, "--build-arg=GOFLAGS="}
	for _, name := range []string{"GOROOT", "GOCACHE", "GOMODCACHE"} {
		dockerfile += fmt.Sprintf(" %s=%q", name, os.Getenv(name))
		args = append(args, fmt.Sprintf("--volume=%s:%[1]s", os.Getenv(name)))
	}
	b.buildFrom(goImage, dockerfile)
	b.build(dockerfileImage, repository, args...)
}

// save writes an image as an OCI archive, whose layers are compressed as in a registry.
func (b builder) save(image string) string {
	b.s.T.Helper()
	archive := filepath.Join(b.s.Dir, strings.ReplaceAll(filepath.Base(image), ":", "-")+".tar")
	b.buildah("push", b.policy(), "--disable-compression=false", image, "oci-archive:"+archive+":"+image)
	return archive
}

// write creates a file in the scenario's folder and returns its path.
func write(s *harness.Scenario, name, content string) string {
	s.T.Helper()
	path := filepath.Join(s.Dir, name)
	s.Must(os.MkdirAll(filepath.Dir(path), 0o755))
	s.Must(os.WriteFile(path, []byte(content), 0o644))
	return path
}
