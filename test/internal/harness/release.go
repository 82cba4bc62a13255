package harness

import (
	"fmt"

	"k8s.io/apimachinery/pkg/util/version"

	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// Since reports whether the tests run on a release of Kubernetes, such as "1.34", or a later one.
func Since(release string) bool {
	return version.MustParse(tools.Kubernetes()).AtLeast(version.MustParse(release))
}

// Needs skips a test if KUBE_VERSION asks for a release of Kubernetes that lacks a feature.
func Needs(t T, release, feature string) {
	t.Helper()
	if !Since(release) {
		skipIfAsked(t, "it needs Kubernetes "+release+", for "+feature)
	}
}

// NeedsBefore is the same for a feature that a release has removed.
func NeedsBefore(t T, release, feature string) {
	t.Helper()
	if Since(release) {
		skipIfAsked(t, "Kubernetes "+release+" has removed "+feature)
	}
}

// skipIfAsked fails a test that would never run by default.
func skipIfAsked(t T, why string) {
	t.Helper()
	if tools.AskedKubernetes() == "" {
		t.Fatalf("%s", why)
	}
	t.Skipf("%s", why)
}

// checkRelease fails if the API server is older than the tests take it to be, or not of the release that was asked for.
func (c *Cluster) checkRelease() error {
	info, err := c.Client.Discovery().ServerVersion()
	if err != nil {
		return err
	}
	running, err := version.ParseMajorMinor(info.GitVersion)
	if err != nil {
		return err
	}
	expected := version.MustParseMajorMinor(tools.Kubernetes())
	isAnother := tools.AskedKubernetes() != "" && !running.EqualTo(expected)
	if isAnother || running.LessThan(expected) {
		return fmt.Errorf("kube-apiserver is %s, and the tests expect %s: set KUBE_VERSION to the release that you want, "+
			"and take any other out of KUBE_BIN", info.GitVersion, tools.Kubernetes())
	}
	return nil
}
