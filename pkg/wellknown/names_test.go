package wellknown

import (
	"strings"
	"testing"
)

func TestNamesAreUpstreams(t *testing.T) {
	for got, want := range map[string]string{
		AttacherFinalizer("ebs.csi.aws.com"):          "external-attacher/ebs-csi-aws-com",
		AttacherFinalizer("odd."):                     "external-attacher/odd-X",
		LeaseName(RoleProvisioner, "ebs.csi.aws.com"): "ebs-csi-aws-com",
		LeaseName(RoleAttacher, "ebs.csi.aws.com"):    "external-attacher-leader-ebs-csi-aws-com",
		LeaseName(RoleRecycler, "Nfs.io"):             "outrigger-recycler-nfs-io",
		JournalName("Nfs.io", ""):                     "outrigger-nfs.io",
		JournalName("nfs.io", "node-1"):               "outrigger-nfs.io.node-1",
		AttacherJournalName("Nfs.io", ""):             "outrigger.attacher.nfs.io",
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestALongJournalNameIsShortenedAndStaysDistinct(t *testing.T) {
	long := strings.Repeat("n", 250)
	if a, b := JournalName("d", long+"a"), JournalName("d", long+"b"); a == b || len(a) > 253 {
		t.Errorf("got %s and %s", a, b)
	}
}
