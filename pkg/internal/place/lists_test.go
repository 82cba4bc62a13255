package place_test

import (
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/place"
)

func TestWhichHandlesAreOneVolumeAndWhichMayBe(t *testing.T) {
	const gce, disk = "pd.csi.storage.gke.io", "projects/p/zones/a/disks/d"
	for _, c := range []struct {
		driver, a, b     string
		same, resembling bool
	}{
		{gce, disk, "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d", true, false},
		{gce, disk, "projects/p/zones/multi-zone/disks/d", true, false},
		{gce, disk, "projects/p/zones/b/disks/d", false, false},
		{gce, disk, "projects/q/zones/a/disks/d", false, false},
		{"disk.csi.azure.com", "/subscriptions/S/disks/D", "/subscriptions/s/disks/d", true, true},
		{"linodebs.csi.linode.com", "12-old", "12-new", true, false},
		{"linodebs.csi.linode.com", "12-old", "123-old", false, false},
		{"x.io", "vol-a", "VOL-A", false, true},
		{"x.io", "tank/k8s/vol-a", "k8s/vol-a", false, true},
		{"x.io", "vol-a", "vol-a@zone", false, true},
		{"x.io", "vol-1", "vol-10", false, false},
		{"x.io", "", "pool/", false, false},
	} {
		if same, resembling := place.SameVolume(c.driver, c.a, c.b), place.Resembles(c.a, c.b); same != c.same || resembling != c.resembling {
			t.Errorf("%+v: got %t and %t", c, same, resembling)
		}
	}
}
