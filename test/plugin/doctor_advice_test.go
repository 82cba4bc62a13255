package plugin_test

import (
	"fmt"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"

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
	t.Parallel()
	const ours, theirs = "outrigger --leader-election", "csi-provisioner --leader-election"
	// Each has the sidecars of two Deployments, the advice, and the second's sidecar once that is followed. "" is none.
	for code, tc := range map[string]struct{ first, second, advice, mended string }{
		"BothSidecars":          {ours, theirs, "remove upstream's container", ""},
		"BesideCSISidecars":     {ours, "csi-sidecars --leader-election --controllers=resizer", "remove one of the two", ""},
		"NoElection":            {ours, "outrigger -v=2", "Give each --leader-election", ours},
		"LeasesInTwoNamespaces": {theirs, theirs + " --leader-election-namespace=other", "the same --leader-election-namespace", theirs},
		"JournalOff":            {ours, ours + " --journal=off", "Take --journal=off away", ours},
	} {
		t.Run(code, func(t *testing.T) {
			s := newScenario(t)
			s.Class("fast")
			account := s.Account(harness.OutriggerRBAC())
			s.deploy("first", account, 1, tc.first)
			s.deploy("second", account, 1, tc.second)
			if advice := s.advice(code); !strings.Contains(advice, tc.advice) {
				t.Fatalf("the advice is %q", advice)
			}
			if tc.mended == "" {
				s.Kubectl("scale", "deployment/second", "--replicas=0")
			} else {
				s.deploy("second", account, 1, tc.mended)
			}
			s.expectFindings()
		})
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
	s.paste(s.advice("MissingPermission"))
	s.paste(s.advice("SharedStorage"))
	s.Annotate(typo, wellknown.ClassDeleteAfter, "3d")
	s.expectFindings()
}
