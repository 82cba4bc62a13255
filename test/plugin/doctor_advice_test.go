package plugin_test

import (
	"fmt"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// deploy applies a Deployment of the scenario's driver with one sidecar, which is an image and its arguments.
func (s scenario) deploy(name, account string, replicas int, sidecar string) {
	image, args, _ := strings.Cut(sidecar, " ")
	s.Kubectl("apply", "-f", s.write(name+".yaml", fmt.Sprintf(`apiVersion: apps/v1
kind: Deployment
metadata: {name: %[1]s}
spec: {replicas: %[2]d, selector: {matchLabels: {app: %[1]s}}, template: {metadata: {labels: {app: %[1]s}}, spec: {
    serviceAccountName: %[3]s, containers: [{name: driver, image: driver, args: [%[4]s]}, {name: sidecar, image: %[5]s, args: [%[6]s]}]}}}`,
		name, replicas, account, s.DriverName, image, strings.ReplaceAll(args, " ", ", "))))
}

func TestFollowingDoctorsAdviceAboutSidecarsEndsTheFinding(t *testing.T) {
	const ours, theirs = "outrigger --leader-election", "csi-provisioner --leader-election"
	s := newScenario(t)
	s.Class("fast")
	account := s.Account(harness.OutriggerRBAC())
	second := func(sidecar string) { s.deploy("second", account, 1, sidecar) }
	changeTo := func(sidecar string) func(string) {
		return func(string) {
			second(sidecar)
			s.expectFindings()
		}
	}
	remove := func(string) {
		s.Kubectl("scale", "deployment/second", "--replicas=0")
		s.expectFindings()
	}

	s.deploy("first", account, 1, ours)
	second(theirs)
	s.followDoctor("BothSidecars", "remove upstream's container", remove)
	second("csi-sidecars --leader-election --controllers=resizer")
	s.followDoctor("BesideCSISidecars", "remove one of the two", remove)
	second("outrigger -v=2")
	s.followDoctor("NoElection", "Give each --leader-election", changeTo(ours))
	second(ours + " --journal=off")
	s.followDoctor("JournalOff", "Take --journal=off away", changeTo(ours))
	s.deploy("first", account, 1, theirs)
	second(theirs + " --leader-election-namespace=other")
	s.followDoctor("LeasesInTwoNamespaces", "the same --leader-election-namespace", changeTo(theirs))
}

func TestFollowingDoctorsAdviceAboutSnapshotCRDsEndsTheFindings(t *testing.T) {
	// The CRDs are the whole cluster's, so this needs one of its own.
	own := harness.Share(harness.Options{NoCollectors: true})
	t.Cleanup(own.Stop)
	s := scenario{own.Scenario(t, harness.Setup{})}
	s.Class("fast")
	account := s.Account(harness.OutriggerRBAC(wellknown.RoleSnapshotter))
	run := func(roles string) { s.deploy("controller", account, 1, "outrigger --controllers="+roles) }

	run("snapshotter")
	s.followDoctor("SnapshotCRDsMissing", "turn the snapshotter off", func(string) { run("provisioner") })
	run("snapshotter")
	s.followDoctor("SnapshotCRDsMissing", "Install the CRDs", func(string) { s.InstallSnapshotCRDs() })
	s.serveGroupsAs(func(version string) bool { return version == "v1beta1" })
	s.followDoctor("GroupCRDsTooOld", "upgrade the CRDs", func(string) { s.serveGroupsAs(func(string) bool { return true }) })
	s.expectFindings()
}

// serveGroupsAs applies upstream's CRDs for group snapshots, with only some of their versions served.
func (s scenario) serveGroupsAs(isServed func(version string) bool) {
	for _, crd := range s.SnapshotCRDs() {
		if !strings.HasPrefix(crd.GetName(), "volumegroup") {
			continue
		}
		versions, _, err := unstructured.NestedSlice(crd.Object, "spec", "versions")
		s.Must(err)
		for _, item := range versions {
			version, _ := item.(map[string]any)
			version["served"] = isServed(fmt.Sprint(version["name"]))
		}
		s.Must(unstructured.SetNestedSlice(crd.Object, versions, "spec", "versions"))
		text, err := crd.MarshalJSON()
		s.Must(err)
		s.Kubectl("apply", "--server-side", "--force-conflicts", "-f", s.write("crd.json", string(text)))
	}
}

func TestFollowingDoctorsAdviceAboutPermissionsAndClassesEndsTheFindings(t *testing.T) {
	s := newScenario(t)
	s.deploy("controller", s.Account(harness.UpstreamRBAC()), 1, "outrigger --leader-election")
	s.Class("reused", harness.Param("reuseAccessPoint", "true"))
	typo := s.Class("typo", func(c *storagev1.StorageClass) {
		c.Annotations = map[string]string{wellknown.ClassDeleteAfter: "3days"}
	})
	s.expectFindings("ClassKeyMistyped", "MissingPermission", "SharedStorage")
	s.followDoctor("MissingPermission", "Add those rules", s.paste)
	s.followDoctor("SharedStorage", "record it", s.paste)
	s.followDoctor("ClassKeyMistyped", "An annotation can be edited", func(string) { s.Annotate(typo, wellknown.ClassDeleteAfter, "3d") })
	s.expectFindings()
}

func TestFollowingDoctorsAdviceAboutMutableKeysEndsTheFinding(t *testing.T) {
	s := newScenario(t)
	account := s.Account(harness.OutriggerRBAC(wellknown.RoleResizer))
	s.deploy("controller", account, 1, "outrigger --leader-election")
	s.Class("tagged", harness.Param(wellknown.ClassMutablePrefix+"team", "red"))
	s.followDoctor("ClassKeyIgnored", "Add resizer", func(string) {
		s.deploy("controller", account, 1, `outrigger --leader-election "--controllers=provisioner,attacher,resizer"`)
	})
	s.expectFindings()
}
