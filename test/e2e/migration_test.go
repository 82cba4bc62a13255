package e2e_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestAnInTreeClassIsServedThroughTranslation(t *testing.T) {
	const inTree, driver, zoneKey = "kubernetes.io/aws-ebs", "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
	s := cluster.Scenario(t, harness.Setup{DriverName: driver, Capabilities: testdriver.CapPublish | testdriver.CapTopology})
	node := nodeWithTopology(s, "n1", dict{zoneKey: "us-east-1a"})
	nodeWithTopology(s, "n2", dict{zoneKey: "us-east-1b"})
	sidecar := s.StartSidecar()
	claim := s.Claim("data", s.Class("gp2", withParams(dict{"type": "gp2", "fsType": "xfs"}), allowing(corev1.LabelTopologyZone, "us-east-1a"),
		func(c *storagev1.StorageClass) { c.Provisioner = inTree }))
	pv, request, handle := s.WaitBound(claim), createRequestOf(s, claim), s.Driver.Volumes()[0].ID
	expectSame(s, "the parameters", dict{"type": "gp2"}, request.Parameters)
	expectSame(s, "the zones", "us-east-1a", valuesOf(request.AccessibilityRequirements.GetRequisite(), zoneKey))
	expectSame(s, "the PV's source", corev1.PersistentVolumeSource{
		AWSElasticBlockStore: &corev1.AWSElasticBlockStoreVolumeSource{VolumeID: handle, FSType: "xfs"},
	}, pv.Spec.PersistentVolumeSource)
	expectSame(s, "the PV's provisioner", inTree, pv.Annotations[wellknown.AnnProvisionedBy])
	expectSame(s, "the PV's zone", "us-east-1a", pv.Labels[corev1.LabelTopologyZone])

	va := attachNow(s, pv, node)
	expectSame(s, "where the volume is published", []string{harness.NodeID(node)}, s.Driver.PublishedTo(handle))
	expectSame(s, "the published file system", "xfs", publishRequestOf(s, pv.Name).VolumeCapability.GetMount().FsType)
	s.Delete(va, claim)
	s.ExpectClean()
	for _, method := range testdriver.Mutating() {
		sidecar.WaitMetric("csi_sidecar_operations_seconds_count", 1, `/`+string(method)+`"`, `migrated="true"`)
	}

	s.Lifecycle(s.Class("native"), node)
	sidecar.WaitMetric("csi_sidecar_operations_seconds_count", 1, `/CreateVolume"`, `migrated="false"`)
	expectNoComplaints(s, sidecar)
}
