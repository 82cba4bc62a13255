package faults_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

func TestRetainedVolumesAreCountedApartFromBoundAndTrashedOnes(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar()
	class := s.Class("fast")
	bound, released := s.Claim("bound", class), s.Claim("released", class)
	trashed := s.Claim("trashed", s.Class("safe", harness.Param(wellknown.ClassDeleteAfter, "1h")))
	s.WaitBound(trashed)
	setPolicy(s, s.WaitBound(bound), corev1.PersistentVolumeReclaimRetain)
	setPolicy(s, s.WaitBound(released), corev1.PersistentVolumeReclaimRetain)
	s.Delete(released, trashed)
	sidecar.WaitMetric("outrigger_trash_volumes", 1)
	sidecar.WaitMetric("outrigger_retained_volumes", 1)
	sidecar.WaitMetric("outrigger_retained_bytes", 1<<30)
}
