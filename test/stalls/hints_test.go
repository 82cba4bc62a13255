package stalls_test

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// hint is what a failure's message says to do, where that is no input of a call and no wait.
type hint struct {
	// site is the function that gives it, and says is a part of it.
	site, says string
	// play brings the failure about. Follow does what the hint says, and waits for the work to be done.
	play func(b *bed) (on harness.Object, follow func())
	// flags are for the sidecar, and other are the capabilities in which its driver differs from everyCall.
	flags []string
	other testdriver.Capability
}

func TestFollowingAHintEndsTheFailureAndDestroysNothing(t *testing.T) {
	for _, h := range hints() {
		t.Run(h.site+": "+h.says, func(t *testing.T) {
			b := newBed(t, everyCall^h.other, harness.FastRetry(h.flags...)...)
			on, follow := h.play(b)
			b.Eventually("the hint", func() error {
				if events := b.Events(on); !slices.ContainsFunc(events, wait{wayOut: h.says}.isIn) {
					return errors.New(harness.Lines(events, harness.DescribeEvent))
				}
				return nil
			})
			follow()
			b.WaitIdle()
			for _, deletion := range b.Driver.Calls(testdriver.Delete, testdriver.DeleteSnapshot) {
				if deletion.Err == nil {
					t.Errorf("something was destroyed: %v", deletion.Request)
				}
			}
		})
	}
}

func hints() []hint {
	return slices.Concat(hintsOfClaims(), hintsOfClones(), hintsOfRestores(), hintsOfPlaces(), hintsOfResizes(),
		hintsOfAttachments(), hintsOfDeletions(), hintsOfRecycling(), hintsOfSnapshots())
}

// pastes runs the first of the plugin's commands in an object's events.
func (b *bed) pastes(on harness.Object) func() {
	return func() {
		command := regexp.MustCompile("`kubectl outrigger ([^`]+)`").FindStringSubmatch(harness.Lines(b.Events(on), harness.DescribeEvent))
		if command == nil {
			b.T.Fatalf("no event of %s has a command", on.GetName())
		}
		if output, code := b.plugin(strings.Fields(command[1])...); code != 0 {
			b.T.Fatalf("%s ended with %d: %s", command[0], code, output)
		}
	}
}

func (b *bed) patches(o harness.Object, patch string) func() { return func() { b.Patch(o, patch) } }

func (b *bed) restartsWith(flag string) func() {
	return func() {
		b.sidecar.Args = append(b.sidecar.Args, flag)
		b.sidecar.Restart()
	}
}

// recreates makes a claim again, of its class and with other edits.
func (b *bed) recreates(c *claim, edits ...func(*claim)) func() {
	class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: *c.Spec.StorageClassName}}
	return then(b.deletes(c), b.isGone(c), func() { b.WaitBound(b.Claim(c.Name, class, edits...)) })
}

func (b *bed) withAttributes(name string) func(*claim) {
	harness.NeedsAttributesClasses(b.T)
	return func(c *claim) { c.Spec.VolumeAttributesClassName = new(b.Name(name)) }
}

func (b *bed) foreignAttributesClass(name string) {
	class := b.AttributesClass(name)
	b.ForceDelete(class)
	class.ResourceVersion, class.UID, class.DriverName = "", "", "other.example.com"
	b.Create(class)
}

func hintsOfClaims() []hint {
	return []hint{
		{site: "datasource.refuseTooSmall", says: "Recreate it with a size of at least 2Gi",
			play: func(b *bed) (harness.Object, func()) {
				class := b.Class("fast")
				source := b.Claim("source", class, harness.Size("2Gi"))
				b.WaitBound(source)
				c := b.Claim("data", class, harness.CloneOf(source))
				return c, b.recreates(c, harness.CloneOf(source), harness.Size("2Gi"))
			}},
		{site: "plan.Planner.fill", says: "Create a PV for this claim by hand", other: testdriver.CapNoCreate,
			play: func(b *bed) (harness.Object, func()) {
				class := b.Class("fast")
				c := b.Claim("data", class)
				return c, then(func() { b.PV("static", func(pv *volume) { pv.Spec.StorageClassName = class.Name }) }, b.isBound(c))
			}},
		{site: "plan.Planner.addAttributes", says: "Recreate the claim without one", other: testdriver.CapModify,
			play: func(b *bed) (harness.Object, func()) {
				c := b.Claim("data", b.Class("fast"), b.withAttributes("gold"))
				return c, b.recreates(c)
			}},
		{site: "plan.Planner.readAttributes", says: "Use a class of this driver",
			play: func(b *bed) (harness.Object, func()) {
				b.foreignAttributesClass("foreign")
				b.AttributesClass("gold")
				c := b.Claim("data", b.Class("fast"), b.withAttributes("foreign"))
				return c, b.recreates(c, b.withAttributes("gold"))
			}},
		{site: "provision.claimReconciler.explainMissingClass", says: "Create it, or recreate the claim",
			play: func(b *bed) (harness.Object, func()) {
				c := b.NewClaim("data", b.NewClass("fast"))
				c.Annotations = map[string]string{"volume.kubernetes.io/storage-provisioner": b.DriverName}
				b.Create(c)
				return c, then(func() { b.Class("fast") }, b.isBound(c))
			}},
		{site: "records.NameTaken", says: "Raise --volume-name-uuid-length",
			flags: []string{"--volume-name-uuid-length=1", "--volume-name-prefix=short"},
			play: func(b *bed) (harness.Object, func()) {
				// A name has one of 16 digits, so the 17th claim at the latest finds its name taken.
				class, taken := b.Class("fast"), map[byte]bool{}
				for {
					c := b.Claim(fmt.Sprint("data-", len(taken)), class)
					if taken[c.UID[0]] {
						return c, then(b.restartsWith("--volume-name-uuid-length=32"), b.isBound(c))
					}
					taken[c.UID[0]] = true
					b.WaitBound(c)
				}
			}},
		{site: "plan.Planner.place", says: "Remove that key",
			play: func(b *bed) (harness.Object, func()) {
				c := b.Claim("data", b.Class("fast", harness.Param(wellknown.ClassZones, "zone-a")))
				return c, then(func() { b.ReplaceClass("fast") }, b.isBound(c))
			}},
	}
}

func hintsOfResizes() []hint {
	return []hint{
		{site: "resize.modifier.refuseForeign", says: "Name one of this driver's classes in the claim",
			play: func(b *bed) (harness.Object, func()) {
				b.foreignAttributesClass("foreign")
				b.AttributesClass("gold")
				c, _ := b.bound("data")
				b.ChangeClass(c, "foreign")
				return c, then(func() { b.ChangeClass(c, "gold") }, func() { b.WaitClass(c, "gold") })
			}},

		{site: "resize.modifier.try", says: "Take volumeAttributesClassName back", other: testdriver.CapModify,
			play: func(b *bed) (harness.Object, func()) {
				harness.NeedsAttributesClasses(b.T)
				b.AttributesClass("gold")
				c, pv := b.bound("data")
				b.ChangeClass(c, "gold")
				b.WaitMessage(pv, "MODIFY_VOLUME")
				return c, then(b.patches(c, `{"spec": {"volumeAttributesClassName": null}}`), b.isCalm(pv))
			}},
		{site: "resize.expander.checkPossible", says: "Copy the data to a larger claim", other: testdriver.CapExpand,
			play: func(b *bed) (harness.Object, func()) {
				c, _ := b.bound("data")
				b.Resize(c, "2Gi")
				return c, func() {
					b.WaitCapacity(b.Claim("larger", b.ReplaceClass("data"), harness.CloneOf(c), harness.Size("2Gi")), "2Gi")
				}
			}},
		{site: "resize.expander.checkPossible", says: "Lower the request",
			play: func(b *bed) (harness.Object, func()) {
				c, _ := b.bound("data")
				b.Resize(c, "10E")
				return c, b.growsTo(c, "2Gi")
			}},
		{site: "resize.expander.readReply", says: "ask for a size that it supports",
			play: func(b *bed) (harness.Object, func()) {
				b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Rewrite: func(reply proto.Message) {
					if grown := reply.(*csi.ControllerExpandVolumeResponse); grown.CapacityBytes == 2*gi {
						grown.CapacityBytes = gi
					}
				}})
				c, _ := b.bound("data")
				b.Resize(c, "2Gi")
				return c, b.growsTo(c, "4Gi")
			}},
	}
}

func (b *bed) growsTo(c *claim, size string) func() {
	return then(func() { b.Resize(c, size) }, func() { b.WaitCapacity(c, size) })
}

// isCalm waits until a PV shows no message of the sidecar's.
func (b *bed) isCalm(pv *volume) func() {
	return func() {
		b.WaitFor(pv, "to lose its message", func() bool { return !strings.Contains(pv.Status.Message, "Outrigger") })
	}
}
