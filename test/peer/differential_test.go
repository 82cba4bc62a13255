//go:build peer

package peer_test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// intended returns a pattern for each difference that is meant. docs/compatibility.md sums them up.
func intended() map[string]string {
	return map[string]string{
		"a new PV has the attacher's finalizer already": `: new PV\.metadata\.finalizers\.external-attacher/\S+: absent => present$`,
		"a PV has the path that its attributes do not tell": `^(directory|kept-directory|parameters): \w+ PV\.metadata\.annotations\.` +
			`csi-outrigger\.io/place: absent => "\S+"$`,
		"such a PV says that its deletion erases nothing": `^kept-directory: \w+ PV\.metadata\.annotations\.csi-outrigger\.io/on-delete: ` +
			`absent => "retain"$`,
		"an attachment records the handle": `: attachment\.metadata\.annotations\.csi-outrigger\.io/volume-handle: absent ` +
			`=> "HANDLE-OF-\S+"$`,
		"an attachment records the publish Secret": `: attachment\.metadata\.annotations\.csi-outrigger\.io/publish-secret: ` +
			`absent => "SCENARIO/\S+"$`,
		"an attachment records its own UID": `: attachment\.metadata\.annotations\.csi-outrigger\.io/attachment-uid: ` +
			`absent => "\S+"$`,
		"a detach gives its reason": `: ControllerUnpublishVolume \d+\.reason: absent => "NODE_CLEANUP_SUCCEEDED"$`,
		"an attachError says more": `: attachment\.status\.attachError\.message: "CSI does not support .*" => ` +
			`".+: CSI does not support .*"$`,
	}
}

func TestRequestsAndObjectsAreUpstreamsFieldByField(t *testing.T) {
	compare(t, deployments(), intended(), func(t *testing.T, d deployment) (theirs, ours fields) {
		return observe(t, d, upstream), observe(t, d, outrigger)
	})
}

// trial is one sample on its way through a lifecycle.
type trial struct {
	sample
	pvc *corev1.PersistentVolumeClaim
	pv  *corev1.PersistentVolume
	va  *storagev1.VolumeAttachment
	// handle is the volume's ID in the backend.
	handle string
}

// observe takes a deployment's samples through one implementation, and returns all that it sent and wrote.
func observe(t *testing.T, d deployment, maker teamMaker) fields {
	t.Helper()
	st := newStage(cluster.Cluster(t).Scenario(t, d.setup))
	st.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Rewrite: st.varyReply})
	// Everything exists before the start, so that no cache's lag can change a request.
	var trials []*trial
	for _, sample := range d.samples(st) {
		trials = append(trials, st.prepare(sample))
	}
	f := d.flags
	if slices.Contains(f.provisioner, "--node-deployment") {
		node := st.nodes["zone-b"]
		f.env = []string{"NODE_NAME=" + node.Name}
		f.endpoint = testdriver.Endpoint{NodeID: harness.NodeID(node), Topology: map[string]string{st.ZoneKey: "zone-b"}}
	}
	team := maker(st.Scenario, f).start()
	defer team.kill()

	found := fields{}
	served := slices.DeleteFunc(slices.Clone(trials), func(x *trial) bool { return x.refused })
	for _, step := range []func(*trial, fields){st.provisioned, st.attach, st.attached, st.release, st.released} {
		for _, x := range served {
			step(x, found)
		}
	}
	for _, x := range trials {
		if x.refused {
			found[x.name+": event"] = st.WaitEvent(x.pvc, wellknown.ReasonProvisioningFailed).Type
		}
		st.addCalls(x, found)
	}
	for i, request := range capacityRequests(st.Scenario, team) {
		found[fmt.Sprint("all: GetCapacity ", i+1)] = request
	}
	return st.normalized(found, trials)
}

// varyReply gives the replies that a class's parameter "reply" asks for.
func (st *stage) varyReply(reply proto.Message) {
	volume := reply.(*csi.CreateVolumeResponse).GetVolume()
	stored, _ := st.Driver.Volume(volume.GetVolumeId())
	switch stored.Parameters["reply"] {
	case "larger":
		volume.CapacityBytes *= 3
	case "no size":
		volume.CapacityBytes = 0
	case "two topologies":
		volume.AccessibleTopology = []*csi.Topology{
			{Segments: map[string]string{st.ZoneKey: "zone-c"}},
			{Segments: map[string]string{st.ZoneKey: "zone-a"}},
		}
	}
}

func (st *stage) prepare(sample sample) *trial {
	x := &trial{sample: sample}
	if sample.static != nil {
		x.pv = st.PV(sample.name, sample.static)
		return x
	}
	x.pvc = st.Claim(sample.name, st.Class(sample.name, sample.class...), sample.claim...)
	return x
}

func (st *stage) provisioned(x *trial, found fields) {
	if x.pvc == nil {
		st.WaitPhase(x.pv, corev1.VolumeAvailable)
	} else {
		x.pv = st.WaitBound(x.pvc)
		st.WaitFor(x.pv, "to have the finalizer that its policy calls for", func() bool {
			return slices.Contains(x.pv.Finalizers, wellknown.FinalizerProvisioner) == x.deletes()
		})
		found.addObject(st.Scenario, x.name+": new PV", x.pv)
	}
	if x.pv.Spec.CSI != nil {
		x.handle = x.pv.Spec.CSI.VolumeHandle
	} else {
		x.handle = x.pv.Spec.AWSElasticBlockStore.VolumeID
	}
}

func (x *trial) deletes() bool {
	return x.pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

func (st *stage) attach(x *trial, _ fields) {
	x.va = st.Attachment(x.pv, st.nodes["zone-b"], func(va *storagev1.VolumeAttachment) {
		if va.Name = st.Name(x.name); x.inline {
			va.Spec.Source = storagev1.VolumeAttachmentSource{InlineVolumeSpec: &corev1.PersistentVolumeSpec{
				PersistentVolumeSource: x.pv.Spec.PersistentVolumeSource, AccessModes: x.pv.Spec.AccessModes,
			}}
		}
	})
}

func (st *stage) attached(x *trial, found fields) {
	// No CSI access mode stands for this pair. Any other failure is a passing one.
	impossible := slices.Equal(x.pv.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce, corev1.ReadOnlyMany})
	st.WaitFor(x.va, "to be answered", func() bool { return x.va.Status.Attached || impossible && x.va.Status.AttachError != nil })
	found.addObject(st.Scenario, x.name+": attachment", x.va)
	if x.va.Status.Attached {
		st.WaitExists(x.pv)
		found.addObject(st.Scenario, x.name+": attached PV", x.pv)
	}
}

func (st *stage) release(x *trial, _ fields) {
	st.Delete(x.va)
	if x.pvc != nil {
		st.Delete(x.pvc)
	}
}

func (st *stage) released(x *trial, found fields) {
	st.WaitGone(x.va)
	if x.pvc != nil && !x.deletes() {
		st.WaitPhase(x.pv, corev1.VolumeReleased)
		found.addObject(st.Scenario, x.name+": released PV", x.pv)
	}
	if !x.deletes() {
		st.Delete(x.pv)
	}
	st.WaitGone(x.pv)
}

// uidPattern matches a claim's UID, whole or as --volume-name-uuid-length=12 leaves it.
func (x *trial) uidPattern() *regexp.Regexp {
	uid := string(x.pvc.UID)
	return regexp.MustCompile(uid + "|" + strings.ReplaceAll(uid, "-", "")[:12])
}

// addCalls adds the requests for a trial's volume.
func (st *stage) addCalls(x *trial, found fields) {
	calls := slices.DeleteFunc(st.Driver.Calls(testdriver.Mutating()...), func(call testdriver.Call) bool {
		byHandle := x.handle != "" && call.VolumeID == x.handle
		byName := x.pvc != nil && call.Method == testdriver.Create && x.uidPattern().MatchString(call.Name)
		return !byHandle && !byName
	})
	found.addRequests(st.Scenario, x.name, calls)
	if x.refused && len(calls) > 0 {
		st.T.Errorf("%s was refused, yet %s was called", x.name, calls[0].Method)
	}
}

// normalized replaces what differs from run to run by what it stands for.
func (st *stage) normalized(found fields, trials []*trial) fields {
	var pairs []string
	for _, x := range trials {
		if x.pvc != nil {
			uid := string(x.pvc.UID)
			pairs = append(pairs, uid, "UID-OF-"+x.name, strings.ReplaceAll(uid, "-", "")[:12], "SHORT-UID-OF-"+x.name)
		}
		if x.handle != "" {
			pairs = append(pairs, x.handle, "HANDLE-OF-"+x.name)
		}
	}
	for _, source := range st.Driver.Volumes() {
		pairs = append(pairs, source.ID, "HANDLE-OF-"+strings.TrimPrefix(source.Name, st.Name("")))
	}
	return found.replacing(append(pairs, st.Namespace, "SCENARIO")...)
}
