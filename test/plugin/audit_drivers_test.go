package plugin_test

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	listsVolumes   = testdriver.CapPublish | testdriver.CapList
	listsSnapshots = testdriver.CapSnapshot | testdriver.CapListSnapshots
	listsBoth      = listsVolumes | listsSnapshots
)

// playedDriver is a real driver, or a habit under a name that Outrigger does not know.
type playedDriver struct {
	harness.Setup
	// add puts in what else a healthy cluster has, and returns what the report is then to have as Unlisted.
	add func(healthyCluster) (unlisted []string)
	// leak is the handle of a leaked volume, and leakListedAs what the report says instead.
	leak, leakListedAs string
	// cannotProveLoss is for one whose lost volume stays Unlisted.
	cannotProveLoss bool
	// then checks what is peculiar to the driver.
	then func(healthyCluster)
}

// healthyCluster has an attached volume and a detached one, and a snapshot if the driver takes any.
type healthyCluster struct {
	audited
	node               *corev1.Node
	claim              *corev1.PersistentVolumeClaim
	attached, detached *corev1.PersistentVolume
}

func realDrivers() map[string]playedDriver {
	named := func(name string, able testdriver.Capability, habits testdriver.Habit) harness.Setup {
		return harness.Setup{DriverName: name, Capabilities: able, Habits: habits}
	}
	hostPath := named("hostpath.csi.k8s.io", canListAll&^testdriver.CapPublish, testdriver.ListsFirstPage|testdriver.GetsAnyVolume)
	hostPath.PageSize = 1
	return map[string]playedDriver{
		"GCE PD": {
			Setup: named("pd.csi.storage.gke.io", listsBoth, testdriver.PadsNodeIDs|testdriver.ZonalHandles),
			add:   addGCEDisks, leak: "projects/p/zones/a/disks/leak", then: checkGCEZones,
		},
		"vSphere": {
			Setup: named("csi.vsphere.vmware.com", listsBoth, testdriver.ListsOnlyAttached|testdriver.ListsFirstNode),
			add:   addVSphereDisk, leak: "leak", then: checkVSphereUUID, cannotProveLoss: true,
		},
		"Azure Disk": {
			Setup: named("disk.csi.azure.com", listsBoth, testdriver.ListsInUpperCase|testdriver.AlwaysGivesToken),
			add:   addAzureDisk, leak: "leak", leakListedAs: "LEAK",
		},
		"AWS EBS": {Setup: named("ebs.csi.aws.com", testdriver.CapPublish|listsSnapshots, testdriver.ListsPublicSnapshots)},
		"Cinder": {
			Setup: named("cinder.csi.openstack.org", canListAll, testdriver.HidesBackups), leak: "leak",
			add: func(s healthyCluster) []string {
				s.Driver.AddVolume(testdriver.Volume{ID: "root-disk", Published: publishedTo(harness.NodeID(s.node))})
				return addBackup(s)
			},
		},
		"Linode": {
			Setup: named("linodebs.csi.linode.com", canList, testdriver.NumberedHandles|testdriver.ListsWithNewLabel), leak: "99-renamed",
		},
		"Hetzner":        {Setup: named("csi.hetzner.cloud", listsVolumes, 0), leak: "leak"},
		"DigitalOcean":   {Setup: named("dobs.csi.digitalocean.com", listsBoth, 0), leak: "leak"},
		"host-path":      {Setup: hostPath},
		"Ceph RBD":       {Setup: named("rbd.csi.ceph.com", testdriver.CapPublish|testdriver.CapSnapshot, testdriver.InternalForErrors)},
		"democratic-csi": {Setup: named("org.democratic-csi.iscsi", canListAll&^testdriver.CapPublish, 0), leak: "leak"},
	}
}

func unknownDrivers() map[string]playedDriver {
	with := func(habits testdriver.Habit) harness.Setup {
		return harness.Setup{Capabilities: listsBoth, Habits: habits}
	}
	onlyDetached := func(s healthyCluster) []string { return []string{handleOf(s.detached)} }
	return map[string]playedDriver{
		"empty node IDs":        {Setup: with(testdriver.PadsNodeIDs), leak: "leak"},
		"another letter case":   {Setup: with(testdriver.ListsInUpperCase), leak: "leak", leakListedAs: "LEAK"},
		"only attached volumes": {Setup: with(testdriver.ListsOnlyAttached), add: onlyDetached, leak: "leak"},
		"hidden backups":        {Setup: with(testdriver.HidesBackups), add: addBackup, leak: "leak"},
		"an endless token":      {Setup: with(testdriver.AlwaysGivesToken), leak: "leak"},
	}
}

func publishedTo(nodeID string) map[string]testdriver.Publication {
	return map[string]testdriver.Publication{nodeID: {}}
}

func (s audited) inTreePV(source corev1.PersistentVolumeSource) *corev1.PersistentVolume {
	pv := s.NewPV("in-tree", "", func(pv *corev1.PersistentVolume) { pv.Spec.PersistentVolumeSource = source })
	s.Create(pv)
	return pv
}

func addGCEDisks(s healthyCluster) []string {
	s.inTreePV(corev1.PersistentVolumeSource{GCEPersistentDisk: &corev1.GCEPersistentDiskVolumeSource{PDName: "old"}})
	s.Driver.AddVolume(testdriver.Volume{ID: "projects/p/zones/z/disks/old"})
	s.Driver.AddVolume(testdriver.Volume{ID: "projects/p/zones/a/disks/vm", Published: publishedTo("projects/p/zones/a/instances/vm")})
	return nil
}

func checkGCEZones(s healthyCluster) {
	adopt := func(handle string) result {
		return s.run("adopt", handle, "--class", s.Name("fast"), "--size=1Gi", "--dry-run")
	}
	s.Must(adopt("projects/p/zones/z/disks/old").check(failed, "pv/"+s.Name("in-tree")+" already names"))
	second := strings.Replace(handleOf(s.detached), "/zones/a/", "/zones/b/", 1)
	s.Driver.AddVolume(testdriver.Volume{ID: second})
	s.expectFound("UnnamedVolume " + second)
	s.Must(adopt(second).check(fine, "would be created"))
	s.Driver.Drop(second)
}

const vSphereDisk = "[ds] kubevols/old.vmdk"

func addVSphereDisk(s healthyCluster) []string {
	s.Driver.AddVolume(testdriver.Volume{ID: vSphereDisk})
	pv := s.inTreePV(corev1.PersistentVolumeSource{VsphereVolume: &corev1.VsphereVirtualDiskVolumeSource{VolumePath: vSphereDisk}})
	s.WaitAttached(s.Attachment(pv, s.node))
	return []string{handleOf(s.detached)}
}

// checkVSphereUUID lists the in-tree disk by its UUID, beside a leak on the same node. Nothing tells which is which.
func checkVSphereUUID(s healthyCluster) {
	s.sidecar.Kill()
	s.Driver.Drop(vSphereDisk)
	for _, id := range []string{"uuid-1", "uuid-2"} {
		s.Driver.AddVolume(testdriver.Volume{ID: id, Bytes: 1 << 30, Published: publishedTo(harness.NodeID(s.node))})
	}
	s.sidecar.Start()
	s.expectFound("UnnamedVolume uuid-2", "Unlisted "+handleOf(s.detached))
	s.Must(s.adopt("uuid-2").check(failed, "pv/"+s.Name("in-tree")))
	s.Driver.Drop("uuid-2")
}

func addAzureDisk(s healthyCluster) []string {
	const disk = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/old"
	unlisted := map[string]string{testdriver.ParamHabits: testdriver.MissingFromList.String()}
	s.Driver.AddVolume(testdriver.Volume{ID: disk, Parameters: unlisted})
	source := &corev1.AzureDiskVolumeSource{DiskName: "old", DataDiskURI: disk, Kind: new(corev1.AzureManagedDisk)}
	s.WaitAttached(s.Attachment(s.inTreePV(corev1.PersistentVolumeSource{AzureDisk: source}), s.node))
	return []string{disk}
}

func addBackup(s healthyCluster) []string {
	asBackup := func(c *snapshotv1.VolumeSnapshotClass) {
		c.Parameters = map[string]string{testdriver.ParamType: "backup"}
	}
	s.WaitReady(s.Snapshot("backup", s.claim, s.SnapshotClass("backup", asBackup)))
	return []string{s.Driver.Snapshots()[0].ID}
}

func TestTheAuditIsQuietOnAHealthyClusterAndFindsRealLeaksAndLosses(t *testing.T) {
	t.Parallel()
	for _, drivers := range []map[string]playedDriver{realDrivers(), unknownDrivers()} {
		for name, d := range drivers {
			t.Run(name, func(t *testing.T) {
				s, snapshot := newHealthyCluster(t, d.Setup)
				var unlisted []string
				if d.add != nil {
					unlisted = d.add(s)
				}
				s.expectQuiet(d, unlisted)
				if d.then != nil {
					d.then(s)
				}
				s.expectLeaksAndLosses(d, snapshot)
			})
		}
	}
}

func newHealthyCluster(t *testing.T, setup harness.Setup) (s healthyCluster, snapshot string) {
	s.audited = newAudited(t, setup, "--controllers=provisioner,attacher,snapshotter", "--reconcile-sync=100ms")
	s.RunSnapshotController()
	class := s.Class("fast")
	s.node, s.claim = s.Node("n1", ""), s.Claim("attached", class)
	s.attached, s.detached = s.WaitBound(s.claim), s.WaitBound(s.Claim("detached", class))
	s.WaitAttached(s.Attachment(s.attached, s.node))
	if setup.Capabilities&testdriver.CapSnapshot != 0 {
		s.WaitReady(s.Snapshot("monday", s.claim, s.SnapshotClass("daily")))
		snapshot = s.Driver.Snapshots()[0].ID
	}
	return s, snapshot
}

func (s healthyCluster) expectQuiet(d playedDriver, unlisted []string) {
	s.T.Helper()
	for i := range unlisted {
		unlisted[i] = "Unlisted " + unlisted[i]
	}
	s.expectFound(unlisted...)
	s.ExpectNoWarnings()
	s.expectAlerts()
	if d.Capabilities&testdriver.CapList != 0 {
		s.says("audit "+s.DriverName, fine)
	}
	if calls := s.Driver.Count(testdriver.Publish); calls > len(s.Attachments()) {
		s.T.Errorf("%d attachments took %d publishes", len(s.Attachments()), calls)
	}
}

func (s healthyCluster) expectLeaksAndLosses(d playedDriver, snapshot string) {
	s.T.Helper()
	var want []string
	if d.Capabilities&testdriver.CapList != 0 {
		s.Driver.Drop(handleOf(s.attached))
	}
	// A driver that is known to list only attached volumes may merely have lost the attachment.
	if d.Capabilities&testdriver.CapList != 0 && !d.cannotProveLoss {
		want = append(want, "MissingVolume "+handleOf(s.attached))
	}
	if d.leak != "" {
		leak := testdriver.Volume{ID: d.leak}
		if d.Habits&testdriver.ListsOnlyAttached != 0 {
			leak.Published = publishedTo("id-gone")
		}
		s.Driver.AddVolume(leak)
		want = append(want, "UnnamedVolume "+cmp.Or(d.leakListedAs, d.leak))
	}
	if d.Capabilities&testdriver.CapListSnapshots != 0 {
		s.Driver.Drop(snapshot)
		s.Driver.AddSnapshot(testdriver.Snapshot{ID: "2026", SourceVolume: handleOf(s.detached)})
		want = append(want, "MissingSnapshot "+snapshot, "UnnamedSnapshot 2026")
	}
	if len(want) == 0 {
		return // the driver gives no means
	}
	s.awaitPasses()
	got := slices.DeleteFunc(s.found(), func(line string) bool { return strings.HasPrefix(line, "Unlisted ") })
	if !slices.Equal(got, want) {
		s.T.Fatalf("the audit found %q, want %q", got, want)
	}
	s.expectAlerts("OutriggerStorageMissing", "OutriggerBackendDiffers")
}

// expectAlerts evaluates the chart's rules for the auditor, without their waiting times.
func (s audited) expectAlerts(want ...string) {
	s.T.Helper()
	file, err := os.ReadFile("../../charts/outrigger/files/alerts.yaml")
	s.Must(err)
	var rules []struct{ Alert, Needs, Expr string }
	s.Must(yaml.Unmarshal(file, &rules))
	_, metrics := s.sidecar.Get("/metrics")
	var firing []string
	for _, rule := range rules {
		if rule.Needs == "auditor" && s.fires(rule.Expr, metrics) {
			firing = append(firing, rule.Alert)
		}
	}
	if !slices.Equal(firing, want) {
		s.T.Fatalf("the alerts %q fire, want %q", firing, want)
	}
}

func (s audited) fires(expr, metrics string) bool {
	s.T.Helper()
	rule := regexp.MustCompile(`^(\w+)\{SELECTOR(?:, kind([=!])~"(.*)")?\} (?:> 0|== 1)$`).FindStringSubmatch(expr)
	if rule == nil {
		s.T.Fatalf("cannot evaluate %s", expr)
	}
	name, isNegated, kinds := rule[1], rule[2] == "!", regexp.MustCompile(`kind="(`+rule[3]+`)"`)
	series := regexp.MustCompile(`(?m)^`+name+`(\{.*\})? (\S+)$`).FindAllStringSubmatch(metrics, -1)
	if len(series) == 0 {
		s.T.Fatalf("the sidecar does not export %s", name)
	}
	return slices.ContainsFunc(series, func(sample []string) bool {
		isSelected := rule[2] == "" || kinds.MatchString(sample[1]) != isNegated
		return isSelected && sample[2] != "0"
	})
}
