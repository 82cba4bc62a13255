package stalls_test

import (
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// stored is an error or a condition that a role stores on an object.
type stored struct {
	// marks are its conditions and states, or else the function that writes it.
	marks []string
	// provoke returns once the work has been asked for.
	provoke func(b *bed) storedOn
}

type storedOn struct {
	object harness.Object
	// shows reports whether the object, as last read, has it.
	shows func() bool
	// Each of these must end it: the end of its cause, and of its request.
	mend, withdraw func()
}

func TestAStoredErrorGoesWithItsCauseOrItsRequest(t *testing.T) {
	for name, row := range storedErrors() {
		for _, end := range []string{"mended", "withdrawn"} {
			t.Run(name+" is "+end, func(t *testing.T) {
				b := newBed(t, everyCall, harness.FastRetry("--journal-give-up-after=3s")...)
				on := row.provoke(b)
				b.WaitFor(on.object, "to show it", on.shows)
				// It must also go if another process has stored it.
				b.sidecar.Restart()
				map[string]func(){"mended": on.mend, "withdrawn": on.withdraw}[end]()
				b.Until("it to go", func() bool { return !b.Get(on.object) || !on.shows() })
			})
		}
	}
}

func TestEveryStoredErrorHasARow(t *testing.T) {
	conditions := regexp.MustCompile(`corev1\.PersistentVolumeClaim(\w*(?:Resiz|Modify)\w*)`)
	writesStatus := regexp.MustCompile(`statusError\{Time|storagev1\.VolumeError\{|cluster\.VolumeStatus\{|UpdateStatus\(`)
	var inSource []string
	for name, text := range functions(t) {
		for _, found := range conditions.FindAllStringSubmatch(text, -1) {
			inSource = append(inSource, found[1])
		}
		if writesStatus.MatchString(text) {
			inSource = append(inSource, name)
		}
	}
	inRows := []string{
		// The kubelet stores these, and takes them off.
		"NodeResizeInProgress", "NodeResizeInfeasible", "NodeResizeError",
		// These are no errors. They hand over to the kubelet, which takes them off.
		"NodeResizePending", "FileSystemResizePending",
		// This is the type of the states.
		"ModifyVolumeStatus",
	}
	for _, row := range storedErrors() {
		inRows = append(inRows, row.marks...)
	}
	expectSame(t, "the stored errors", inSource, inRows)
}

func storedErrors() map[string]stored {
	all := storedOnClaims()
	maps.Copy(all, storedOnVolumes())
	maps.Copy(all, storedOnContents())
	all["an unhealthy volume"] = storedByHealthMonitor()
	return all
}

// showsWork reports whether a claim has any condition or state of the resizer's.
func showsWork(c *claim) bool {
	isResizers := func(condition corev1.PersistentVolumeClaimCondition) bool {
		return strings.Contains(string(condition.Type), "Resiz") || strings.Contains(string(condition.Type), "Modify")
	}
	return slices.ContainsFunc(c.Status.Conditions, isResizers) || stateOf(c) != "" || c.Status.ModifyVolumeStatus != nil
}

func storedOnClaims() map[string]stored {
	failingExpansion := func(code codes.Code) func(*bed) storedOn {
		return func(b *bed) storedOn {
			c, _ := b.bound("data")
			failing := b.refuse(testdriver.Expand, code)
			b.Resize(c, "2Gi")
			b.waitHits(failing, 2)
			grownByHand := func() { b.UpdateStatus(c, func() { c.Status.Capacity = c.Spec.Resources.Requests }) }
			return storedOn{c, func() bool { return showsWork(c) }, failing.Remove, grownByHand}
		}
	}
	changing := func(b *bed, c *claim, mend func()) storedOn {
		b.ChangeClass(c, "gold")
		b.waitWarning(c)
		return storedOn{c, func() bool { return showsWork(c) }, mend, func() { b.Update(c, func() { c.Spec.VolumeAttributesClassName = nil }) }}
	}
	return map[string]stored{
		"a failed expansion": {
			[]string{"Resizing", "ControllerResizeInProgress", "ControllerResizeError"}, failingExpansion(codes.Internal),
		},
		"an infeasible expansion": {[]string{"ControllerResizeInfeasible"}, failingExpansion(codes.OutOfRange)},
		"a refused attributes class": {
			[]string{"VolumeModifyingVolume", "VolumeModifyVolumeError", "ModifyVolumeInProgress", "ModifyVolumeInfeasible"},
			func(b *bed) storedOn {
				c, _ := b.bound("data")
				b.attributes(wrong)
				on := changing(b, c, func() { b.attributes(right) })
				b.WaitFor(c, "to be infeasible", func() bool {
					return c.Status.ModifyVolumeStatus.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible
				})
				return on
			},
		},
		"a missing attributes class": {[]string{"ModifyVolumePending"}, func(b *bed) storedOn {
			c, _ := b.bound("data")
			return changing(b, c, func() { b.attributes(right) })
		}},
	}
}

func storedOnVolumes() map[string]stored {
	const message, attachmentError = "report.status.sync", "attach.events.failed"
	hasMessage := func(pv *volume) func() bool {
		return func() bool { return strings.Contains(pv.Status.Message, driverWords) }
	}
	return map[string]stored{
		"an attachment's attachError": {[]string{attachmentError}, func(b *bed) storedOn {
			failing, va := b.refuse(testdriver.Publish, codes.Internal), b.Attachment(b.PV("static"), b.Node("node", ""))
			return storedOn{va, func() bool { return va.Status.AttachError != nil }, failing.Remove, func() { b.Delete(va) }}
		}},
		"an attachment's detachError": {[]string{attachmentError}, func(b *bed) storedOn {
			failing, va := b.refuse(testdriver.Unpublish, codes.Internal), b.attach(b.PV("static"))
			b.Delete(va)
			return storedOn{va, func() bool { return va.Status.DetachError != nil }, failing.Remove, func() { b.ForceDelete(va) }}
		}},
		"the attacher's line on a PV": {[]string{message}, func(b *bed) storedOn {
			failing, pv := b.refuse(testdriver.Publish, codes.Internal), b.PV("static")
			va := b.Attachment(pv, b.Node("node", ""))
			return storedOn{pv, hasMessage(pv), failing.Remove, func() { b.Delete(va) }}
		}},
		"the provisioner's line on a PV": {[]string{message}, func(b *bed) storedOn {
			c, pv := b.bound("data")
			failing := b.refuse(testdriver.Delete, codes.Internal)
			b.Delete(c)
			return storedOn{pv, hasMessage(pv), failing.Remove, func() { b.Patch(pv, `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`) }}
		}},
		"the resizer's line on a PV": {[]string{message}, func(b *bed) storedOn {
			c, pv := b.bound("data", harness.Retain)
			failing := b.refuse(testdriver.Expand, codes.Internal)
			b.Resize(c, "2Gi")
			return storedOn{pv, hasMessage(pv), failing.Remove, func() { b.Delete(c) }}
		}},
	}
}

func storedOnContents() map[string]stored {
	const statusError = "snapshot.snapshotter.report"
	retain := func(class *harness.SnapshotClass) { class.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain }
	return map[string]stored{
		"a content's error": {[]string{statusError}, func(b *bed) storedOn {
			failing := b.refuse(testdriver.CreateSnapshot, codes.Internal)
			snapshot, _ := b.snapshot(retain)
			c := harness.ContentOf(snapshot)
			// The error must not wait for the snapshot to be done.
			atWork := func() { b.refuse(testdriver.CreateSnapshot, codes.Aborted); failing.Remove() }
			withdraw := func() {
				b.WaitCalls(testdriver.CreateSnapshot, b.Driver.Count(testdriver.CreateSnapshot)+1)
				b.Delete(snapshot)
			}
			return storedOn{c, func() bool { return statusOf(c).Error != nil }, atWork, withdraw}
		}},
		"a group's error": {[]string{statusError}, func(b *bed) storedOn {
			failing := b.refuse(testdriver.CreateGroup, codes.InvalidArgument)
			g, _ := b.group(nil)
			withdraw := func() {
				b.WaitCalls(testdriver.CreateGroup, b.Driver.Count(testdriver.CreateGroup)+1)
				b.Annotate(g, wellknown.AnnGroupBeingDeleted, "yes")
			}
			return storedOn{g, func() bool { return g.Status != nil && g.Status.Error != nil }, failing.Remove, withdraw}
		}},
	}
}
