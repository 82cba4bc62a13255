//go:build node

package node

import (
	"flag"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

var focus = flag.String("focus", "", "run only the specs of the storage suite that match this expression")

// leftOut maps an expression for specs that this node cannot run to the reason.
func leftOut() map[string]string {
	return map[string]string{
		`\[Disruptive\]`:         "it restarts the kubelet over SSH",
		`block volmode|[Bb]lock`: "a block volume is a loop device, which namespaces do not confine",
		`\[Feature:Windows\]`:    "it needs Windows",
		`any volume data source`: "it pulls a populator's image",
	}
}

// suite is Kubernetes' external storage suite, with a node to run on.
type suite struct{ *harness.Scenario }

const agnhostImage = "localhost/agnhost:test"

// standIns maps the images that the suite's pods use to what plays them here.
func standIns() map[string]string {
	return map[string]string{
		"agnhost": agnhostImage, "busybox": busyboxImage, "glibc-dns-testing": busyboxImage, "nginx": pauseImage, "pause": pauseImage,
	}
}

func newSuite(t *testing.T, options harness.Options) suite {
	options.Workloads = true
	options.APIServerArgs = []string{"--kubelet-preferred-address-types=InternalIP"}
	options.ControllerManagerArgs = []string{"--controllers=ephemeral-volume-controller,volumeattributesclass-protection-controller"}
	// Hundreds of claims come and go, so the binder keeps its usual pace.
	options.BinderSync = 15 * time.Second
	cluster, err := harness.Start(t.Context(), options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(cluster.Stop)
	s := suite{cluster.Scenario(t, harness.Setup{ID: "suite", Quiet: true})}

	images := builder{s.Scenario}
	images.buildBusybox()
	images.include(s.program("agnhost"))
	images.buildFrom(agnhostImage, "FROM "+busyboxImage+`
COPY agnhost /agnhost
ENTRYPOINT ["/agnhost"]
CMD ["pause"]`)
	startNode(s.Scenario, images.save(pauseImage), images.save(busyboxImage), images.save(agnhostImage))
	for image := range strings.FieldsSeq(s.Output(s.Command(s.program("e2e.test"), "--list-images"))) {
		name, _, _ := strings.Cut(filepath.Base(image), ":")
		if standIn, found := standIns()[name]; found {
			s.Output(ctr(s.Scenario, "images", "tag", "--force", standIn, image))
		}
	}
	s.InstallSnapshotCRDs()
	return s
}

func (s suite) program(name string) string {
	path, err := tools.Find(s.Ctx, name)
	s.Must(err)
	return path
}

// run runs the suite for all contenders at once, prints the counts, and returns the results by the driver's name.
func (s suite) run(contenders ...contender) map[string]results {
	// Specs mostly wait, so many more than cores can run.
	args := []string{"--procs=20", "--no-color", "--silence-skips", "--timeout=80m", "--focus=External.Storage.*(" + *focus + ")",
		"--output-dir=" + s.Dir, "--json-report=report.json"}
	for expression := range leftOut() {
		args = append(args, "--skip="+expression)
	}
	args = append(args, s.program("e2e.test"), "--", "--kubeconfig="+s.Cluster.Kubeconfig, "--kubectl-path="+s.program("kubectl"),
		"--provider=skeleton", "--dump-logs-on-failure=false", "--disable-log-dump")
	for _, c := range contenders {
		args = append(args, "--storage.testdriver="+c.define())
	}
	ginkgo, err := harness.StartProcess(s.Command(s.program("ginkgo"), args...), s.Dir+"/suite.log")
	s.Must(err)
	s.T.Logf("the suite writes to %s until the test ends", ginkgo.LogPath())
	began := time.Now()
	<-ginkgo.Done()

	report, err := os.ReadFile(s.Dir + "/report.json")
	if err != nil {
		s.T.Fatalf("the suite left no report: %v\n%s", err, ginkgo.Log())
	}
	byDriver, err := parseReport(report)
	s.Must(err)
	s.T.Logf("the suite took %s", time.Since(began).Round(time.Second))
	for _, c := range contenders {
		s.T.Logf("%s: %s", c.Namespace, byDriver[c.DriverName].summary())
	}
	return byDriver
}

// whyLeftOut explains a spec that the suite did not even start.
func whyLeftOut(name string) string {
	for _, expression := range slices.Sorted(maps.Keys(leftOut())) {
		if regexp.MustCompile(expression).MatchString(name) {
			return leftOut()[expression]
		}
	}
	return "it is not in focus"
}
