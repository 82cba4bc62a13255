package testdriver_test

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/kubernetes-csi/csi-test/v5/pkg/sanity"
	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"

	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestIdentityAndControllerPassTheSanitySuite(t *testing.T) {
	dir := t.TempDir()
	_, socket, _ := serve(t, testdriver.Config{
		Dir: dir, Capabilities: testdriver.CapAll,
		KnownNode: func(id string) bool { return !strings.Contains(id, "fake") },
	})
	config := sanity.NewTestConfig()
	config.Address = socket.Path
	config.TargetPath, config.StagingPath = filepath.Join(dir, "target"), filepath.Join(dir, "staging")
	defer sanity.GinkgoTest(&config).Finalize()

	gomega.RegisterFailHandler(ginkgo.Fail)
	suite, reporter := ginkgo.GinkgoConfiguration()
	// The node service mounts, which needs root. The test on a real node covers it.
	suite.SkipStrings = []string{"Node Service"}
	suite.FailOnEmpty = true
	reporter.NoColor = true
	ginkgo.RunSpecs(t, "CSI sanity", suite, reporter)
}
