package stalls_test

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// input is something that a call is made from, and that a user can mend.
type input struct {
	// field is where it ends up in a request.
	field string
	// spoil makes a call fail for that input, or keeps it from being made.
	spoil func(b *bed) trouble
}

// trouble is on an object. After mend, done waits for the work to end.
type trouble struct {
	on         harness.Object
	mend, done func()
}

// With a backoff and a cache of an hour, only a wake-up explains the next try. Watches wake at once, and polls within a second.
func TestMendingAnyInputRetriesAtOnce(t *testing.T) {
	for name, in := range inputs() {
		t.Run(name, func(t *testing.T) {
			able := everyCall
			if strings.HasSuffix(in.field, "accessibility_requirements") {
				able |= testdriver.CapTopology
			}
			b := newBed(t, able, noRetry("--node-registration-grace=1h")...)
			trouble := in.spoil(b)
			b.Until("the sidecar to tell of the trouble", func() bool {
				return slices.ContainsFunc(b.Events(trouble.on), func(e corev1.Event) bool { return e.Annotations[wellknown.AnnCause] != "" })
			})
			b.WaitIdle()
			before := b.Driver.Count()
			trouble.mend()
			mended := time.Now()
			trouble.done()
			t.Logf("the next call came %s after the mending", b.Driver.Calls()[before].Start.Sub(mended).Round(time.Millisecond))
		})
	}
}

func TestEveryFieldOfARequestHasAnInputOrCannotBeMended(t *testing.T) {
	covered := fixedFields()
	for _, in := range inputs() {
		covered = append(covered, in.field)
	}
	var all []string
	for _, found := range regexp.MustCompile(`csi\.(\w+)Request\b`).FindAllStringSubmatch(source(t, "driver/calls.go"), -1) {
		request, err := protoregistry.GlobalTypes.FindMessageByName(protoreflect.FullName("csi.v1." + found[1] + "Request"))
		if err != nil {
			t.Fatal(err)
		}
		for fields, i := request.Descriptor().Fields(), 0; i < fields.Len(); i++ {
			all = append(all, found[1]+"."+string(fields.Get(i).Name()))
		}
	}
	expectSame(t, "the fields of the requests", all, covered)
}

// fixedFields come from nothing that can be edited.
func fixedFields() []string {
	return []string{
		// Kubernetes lets nobody edit these of an unbound claim, a PV or a content.
		"CreateVolume.name", "CreateVolume.capacity_range", "DeleteVolume.volume_id",
		"ControllerPublishVolume.readonly", "ControllerPublishVolume.volume_context",
		"ControllerExpandVolume.volume_id", "ControllerModifyVolume.volume_id",
		"CreateSnapshot.name", "CreateSnapshot.source_volume_id", "DeleteSnapshot.snapshot_id",
		"ListSnapshots.snapshot_id", "ListSnapshots.source_volume_id",
		"CreateVolumeGroupSnapshot.name", "CreateVolumeGroupSnapshot.source_volume_ids",
		"GetVolumeGroupSnapshot.group_snapshot_id", "GetVolumeGroupSnapshot.snapshot_ids",
		"DeleteVolumeGroupSnapshot.group_snapshot_id", "DeleteVolumeGroupSnapshot.snapshot_ids",
		// These are what was published.
		"ControllerUnpublishVolume.volume_id", "ControllerUnpublishVolume.node_id",
		// These are never sent.
		"ControllerUnpublishVolume.reason", "CreateSnapshot.accessibility_requirements", "NodeGetInfo.controller_get_node_info",
		// These are for paging.
		"ListSnapshots.max_entries", "ListSnapshots.starting_token",
		// No user waits for these. They are asked again at each change of a class or a node.
		"GetCapacity.volume_capabilities", "GetCapacity.parameters", "GetCapacity.accessible_topology",
	}
}

func inputs() map[string]input {
	all := map[string]input{}
	for _, part := range []map[string]input{inputsOfCreates(), inputsOfPlaces(), inputsOfVolumes(), inputsOfResizes(), inputsOfSnapshots()} {
		maps.Copy(all, part)
	}
	for field, use := range usesOfSecrets() {
		all[field+": what the Secret holds"] = input{field, func(b *bed) trouble {
			secret := b.key("key", right)
			on, done := use(b, func() { b.setPassword(secret, wrong); b.sidecar.Restart() })
			return trouble{on, func() { b.setPassword(secret, right) }, done}
		}}
		all[field+": the Secret is missing"] = input{field, func(b *bed) trouble {
			secret := b.key("key", right)
			on, done := use(b, func() { b.Delete(secret); b.refuseWithoutSecret(); b.sidecar.Restart() })
			return trouble{on, func() { b.key("key", right) }, done}
		}}
	}
	return all
}

// refuseWithoutSecret is for the deletions, which are also made without their Secret.
func (b *bed) refuseWithoutSecret() {
	lacksIt := func(c testdriver.Call) bool { return !strings.Contains(fmt.Sprint(c.Request), right) }
	for _, method := range []testdriver.Method{testdriver.Delete, testdriver.DeleteSnapshot, testdriver.DeleteGroup} {
		b.Driver.Inject(testdriver.Fault{Method: method, Match: lacksIt, Err: status.Error(codes.Unauthenticated, driverWords)})
	}
}

// useOfSecret sets a call up with the Secret "key", has that spoilt, and then asks for the call.
type useOfSecret func(b *bed, spoil func()) (on harness.Object, done func())

func usesOfSecrets() map[string]useOfSecret {
	withKey := func(b *bed) func(*group) {
		return func(g *group) {
			g.Annotations = map[string]string{wellknown.AnnGroupSecretName: "key", wellknown.AnnGroupSecretNamespace: b.Namespace}
		}
	}
	return map[string]useOfSecret{
		"CreateVolume.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			spoil()
			c := b.Claim("data", b.Class("fast", b.withSecret("provisioner", "key")))
			return c, func() { b.WaitBound(c) }
		},
		"DeleteVolume.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			c, pv := b.bound("data", b.withSecret("provisioner", "key"))
			spoil()
			b.Delete(c)
			return pv, func() { b.WaitGone(pv) }
		},
		"ControllerPublishVolume.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			c, pv := b.bound("data", b.withSecret("controller-publish", "key"))
			spoil()
			va := b.Attachment(pv, b.Node("node", ""))
			return c, func() { b.WaitAttached(va) }
		},
		"ControllerUnpublishVolume.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			c, pv := b.bound("data", b.withSecret("controller-publish", "key"))
			va := b.attach(pv)
			spoil()
			b.Delete(va)
			return c, func() { b.WaitGone(va) }
		},
		"ControllerExpandVolume.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			c, _ := b.bound("data", b.withSecret("controller-expand", "key"))
			spoil()
			b.Resize(c, "2Gi")
			return c, func() { b.WaitCapacity(c, "2Gi") }
		},
		"ControllerModifyVolume.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			c, _ := b.bound("data", b.withSecret("controller-modify", "key"))
			spoil()
			b.AttributesClass("gold")
			b.ChangeClass(c, "gold")
			return c, func() { b.WaitClass(c, "gold") }
		},
		"CreateSnapshot.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			spoil()
			snapshot, _ := b.snapshot(parameters(b.secretKeys("snapshotter", "key")))
			return snapshot, func() { b.WaitReady(snapshot) }
		},
		"DeleteSnapshot.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			snapshot, _ := b.snapshot(parameters(b.secretKeys("snapshotter", "key")))
			b.WaitReady(snapshot)
			spoil()
			b.Delete(snapshot)
			return snapshot, func() { b.WaitGone(snapshot) }
		},
		"ListSnapshots.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			spoil()
			c, _ := b.importInClass("key")
			return c, func() { b.waitReady(c) }
		},
		"CreateVolumeGroupSnapshot.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			spoil()
			g, _ := b.group(nil, withKey(b))
			return g, func() { b.waitGroup(g) }
		},
		"GetVolumeGroupSnapshot.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			spoil()
			g, _ := b.group(b.secretKeys("group-snapshotter-get", "key"), func(g *group) {
				g.Spec.Source = groupv1.VolumeGroupSnapshotContentSource{GroupSnapshotHandles: &groupv1.GroupSnapshotHandles{
					VolumeGroupSnapshotHandle: "old", VolumeSnapshotHandles: []string{b.Driver.AddSnapshot(testdriver.Snapshot{Group: "old"})},
				}}
			})
			return g, func() { b.waitGroup(g) }
		},
		"DeleteVolumeGroupSnapshot.secrets": func(b *bed, spoil func()) (harness.Object, func()) {
			g, _ := b.group(nil, withKey(b))
			b.waitGroup(g)
			spoil()
			b.Annotate(g, wellknown.AnnGroupBeingDeleted, "yes")
			b.Delete(g)
			return g, func() { b.WaitGone(g) }
		},
	}
}

func (b *bed) importInClass(listSecret string) (*content, *harness.SnapshotClass) {
	class := b.SnapshotClass("daily", parameters(b.secretKeys("snapshotter-list", listSecret)))
	inClass := func(c *content) { c.Spec.VolumeSnapshotClassName = &class.Name }
	return b.imported("imported", b.Driver.AddSnapshot(testdriver.Snapshot{}), inClass), class
}

func (b *bed) pending(c *claim, mend func()) trouble {
	return trouble{c, mend, func() { b.WaitBound(c) }}
}

// attributes makes the VolumeAttributesClass gold, in place of any other of that name.
func (b *bed) attributes(tier string) {
	harness.NeedsAttributesClasses(b.T)
	class := &storagev1.VolumeAttributesClass{ObjectMeta: metav1.ObjectMeta{Name: b.Name("gold")}}
	if b.Get(class) {
		b.ForceDelete(class)
		b.WaitGone(class)
	}
	b.Create(&storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: b.Name("gold")}, DriverName: b.DriverName, Parameters: map[string]string{"tier": tier},
	})
}

func inputsOfCreates() map[string]input {
	correctedClass := func(mistake func(*bed) func(*storagev1.StorageClass)) func(*bed) trouble {
		return func(b *bed) trouble {
			return b.pending(b.Claim("data", b.Class("fast", mistake(b))), func() { b.ReplaceClass("fast") })
		}
	}
	inGold := func(b *bed) *claim {
		harness.NeedsAttributesClasses(b.T)
		return b.Claim("data", b.Class("fast"), func(c *claim) { c.Spec.VolumeAttributesClassName = new(b.Name("gold")) })
	}
	tier := func(template string) func(*storagev1.StorageClass) {
		return harness.Param(wellknown.ClassParamPrefix+"tier", template)
	}
	return map[string]input{
		"a class's parameter": {"CreateVolume.parameters", correctedClass(func(*bed) func(*storagev1.StorageClass) {
			return harness.Param("tier", wrong)
		})},
		"a class's file system": {"CreateVolume.volume_capabilities", correctedClass(func(*bed) func(*storagev1.StorageClass) {
			return harness.Param(reserved+"fstype", wrong)
		})},
		"the name of a class's Secret": {"CreateVolume.secrets", correctedClass(func(b *bed) func(*storagev1.StorageClass) {
			return b.withSecret("provisioner", b.key("key", wrong).Name)
		})},
		"a claim's label": {"CreateVolume.parameters", func(b *bed) trouble {
			c := b.Claim("data", b.Class("fast", tier("${pvc.labels['tier']}")), func(c *claim) { c.Labels = map[string]string{"tier": wrong} })
			return b.pending(c, func() { b.Update(c, func() { c.Labels["tier"] = right }) })
		}},
		"a namespace's label": {"CreateVolume.parameters", func(b *bed) trouble {
			namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.Namespace}}
			b.Update(namespace, func() { namespace.Labels["tier"] = wrong })
			c := b.Claim("data", b.Class("fast", tier("${namespace.labels['tier']}")))
			return b.pending(c, func() { b.Update(namespace, func() { namespace.Labels["tier"] = right }) })
		}},
		"a new claim's attributes class is missing": {"CreateVolume.mutable_parameters", func(b *bed) trouble {
			return b.pending(inGold(b), func() { b.attributes(right) })
		}},
		"a new claim's attributes class": {"CreateVolume.mutable_parameters", func(b *bed) trouble {
			b.attributes(wrong)
			return b.pending(inGold(b), func() { b.attributes(right) })
		}},
		"the source is missing": {"CreateVolume.volume_content_source", func(b *bed) trouble {
			class := b.Class("fast")
			return b.pending(b.Claim("data", class, harness.CloneOf(b.NewClaim("source", class))), func() { b.Claim("source", class) })
		}},
		"the source is made again": {"CreateVolume.volume_content_source", func(b *bed) trouble {
			source := b.restorable(wrong)
			return b.pending(b.Claim("data", b.Class("fast"), harness.RestoreOf(source)), func() {
				b.ForceDelete(source)
				b.restorable(right)
			})
		}},
		"the selected node": {"CreateVolume.accessibility_requirements", func(b *bed) trouble {
			node := b.NewNode("node", "zone-a")
			b.Create(node)
			return b.pending(b.Claim("data", b.Class("late", harness.LateBinding), harness.OnNode(node)), func() { b.Create(b.NewCSINode(node)) })
		}},
	}
}

// restorable makes the ready VolumeSnapshot "source" for a new snapshot with that ID.
func (b *bed) restorable(id string) *snapshotv1.VolumeSnapshot {
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: b.Meta("source")}
	snapshot.Spec.Source.VolumeSnapshotContentName = new(b.Name(id))
	b.Create(snapshot)
	c := b.imported(id, b.Driver.AddSnapshot(testdriver.Snapshot{ID: id}), func(c *content) {
		c.Spec.VolumeSnapshotRef.Name, c.Spec.VolumeSnapshotRef.UID = snapshot.Name, snapshot.UID
	})
	b.UpdateStatus(c, func() { c.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: &id, ReadyToUse: new(true)} })
	b.UpdateStatus(snapshot, func() {
		snapshot.Status = &snapshotv1.VolumeSnapshotStatus{BoundVolumeSnapshotContentName: &c.Name, ReadyToUse: new(true)}
	})
	return snapshot
}

func (b *bed) setMountOption(pv *volume, option string) {
	b.Update(pv, func() { pv.Spec.MountOptions = []string{option} })
}

func inputsOfVolumes() map[string]input {
	attaching := func(b *bed, va *storagev1.VolumeAttachment, mend func()) trouble {
		return trouble{va, mend, func() { b.WaitAttached(va) }}
	}
	return map[string]input{
		"the name of a PV's Secret for its deletion": {"DeleteVolume.secrets", func(b *bed) trouble {
			c, pv := b.bound("data", b.withSecret("provisioner", b.key("key", right).Name))
			b.Annotate(pv, wellknown.AnnDeletionSecretName, b.key("other", wrong).Name)
			b.Delete(c)
			return trouble{pv, func() { b.Annotate(pv, wellknown.AnnDeletionSecretName, "key") }, func() { b.WaitGone(pv) }}
		}},
		"the PV of an attachment is missing": {"ControllerPublishVolume.volume_id", func(b *bed) trouble {
			return attaching(b, b.Attachment(b.NewPV("static", ""), b.Node("node", "")), func() { b.PV("static") })
		}},
		"a PV's mount options, to attach": {"ControllerPublishVolume.volume_capability", func(b *bed) trouble {
			pv := b.PV("static", func(pv *volume) { pv.Spec.MountOptions = []string{wrong} })
			return attaching(b, b.Attachment(pv, b.Node("node", "")), func() { b.setMountOption(pv, right) })
		}},
		"a node's registration": {"ControllerPublishVolume.node_id", func(b *bed) trouble {
			node := b.NewNode("node", "")
			b.Create(node)
			return attaching(b, b.Attachment(b.PV("static"), node), func() { b.Create(b.NewCSINode(node)) })
		}},
	}
}

func inputsOfResizes() map[string]input {
	growing := func(b *bed, c *claim, mend func()) trouble {
		b.Resize(c, "2Gi")
		return trouble{c, mend, func() { b.WaitCapacity(c, "2Gi") }}
	}
	changing := func(b *bed, c *claim, mend func()) trouble {
		b.ChangeClass(c, "gold")
		return trouble{c, mend, func() { b.WaitClass(c, "gold") }}
	}
	return map[string]input{
		"the size": {"ControllerExpandVolume.capacity_range", func(b *bed) trouble {
			c, _ := b.bound("data")
			b.refuseSizesAbove(2 * gi)
			b.Resize(c, "2Ti")
			return trouble{c, func() { b.Resize(c, "2Gi") }, func() { b.WaitCapacity(c, "2Gi") }}
		}},
		"a PV's mount options, to expand": {"ControllerExpandVolume.volume_capability", func(b *bed) trouble {
			c, pv := b.bound("data")
			b.setMountOption(pv, wrong)
			b.CatchUp()
			return growing(b, c, func() { b.setMountOption(pv, right) })
		}},
		"a PV has no Secret to expand with": {"ControllerExpandVolume.secrets", func(b *bed) trouble {
			c, pv := b.bound("data")
			b.Driver.SetHabits(testdriver.NeedsSecret)
			ref := &corev1.SecretReference{Namespace: b.Namespace, Name: b.key("key", right).Name}
			return growing(b, c, func() { b.Update(pv, func() { pv.Spec.CSI.ControllerExpandSecretRef = ref }) })
		}},
		"the name of a PV's Secret for a change": {"ControllerModifyVolume.secrets", func(b *bed) trouble {
			c, pv := b.bound("data", b.withSecret("controller-modify", b.key("key", wrong).Name))
			b.attributes(right)
			return changing(b, c, func() { b.Annotate(pv, wellknown.AnnModifySecretName, b.key("other", right).Name) })
		}},
		"the attributes class is missing": {"ControllerModifyVolume.mutable_parameters", func(b *bed) trouble {
			c, _ := b.bound("data")
			return changing(b, c, func() { b.attributes(right) })
		}},
		"the attributes class": {"ControllerModifyVolume.mutable_parameters", func(b *bed) trouble {
			c, _ := b.bound("data")
			b.attributes(wrong)
			return changing(b, c, func() { b.attributes(right) })
		}},
		"the claim's choice of an attributes class": {"ControllerModifyVolume.mutable_parameters", func(b *bed) trouble {
			c, _ := b.bound("data")
			b.AttributesClass(wrong)
			b.attributes(right)
			b.ChangeClass(c, wrong)
			return trouble{c, func() { b.ChangeClass(c, "gold") }, func() { b.WaitClass(c, "gold") }}
		}},
	}
}

func inputsOfSnapshots() map[string]input {
	correctedClass := func(before, after func(*bed) map[string]string) func(*bed) trouble {
		return func(b *bed) trouble {
			snapshot, class := b.snapshot(parameters(before(b)))
			return trouble{snapshot, func() { b.Update(class, func() { class.Parameters = after(b) }) }, func() { b.WaitReady(snapshot) }}
		}
	}
	tier := func(value string) func(*bed) map[string]string {
		return func(*bed) map[string]string { return map[string]string{"tier": value} }
	}
	secret := func(name, password string) func(*bed) map[string]string {
		return func(b *bed) map[string]string { return b.secretKeys("snapshotter", b.key(name, password).Name) }
	}
	needsSecret := func(b *bed) map[string]string { return map[string]string{"habits": testdriver.NeedsSecret.String()} }
	return map[string]input{
		"a snapshot class's parameter":          {"CreateSnapshot.parameters", correctedClass(tier(wrong), tier(right))},
		"the name of a snapshot class's Secret": {"CreateSnapshot.secrets", correctedClass(secret("one", wrong), secret("two", right))},
		"a snapshot class has no Secret": {"CreateSnapshot.secrets", correctedClass(needsSecret, func(b *bed) map[string]string {
			all := secret("key", right)(b)
			maps.Copy(all, needsSecret(b))
			return all
		})},
		"the name of a content's Secret": {"DeleteSnapshot.secrets", func(b *bed) trouble {
			c := b.imported("imported", b.Driver.AddSnapshot(testdriver.Snapshot{}))
			b.waitReady(c)
			b.Annotate(c, wellknown.AnnSnapshotSecretNamespace, b.Namespace)
			b.Annotate(c, wellknown.AnnSnapshotSecretName, b.key("one", wrong).Name)
			b.remove(c)
			return trouble{c, func() { b.Annotate(c, wellknown.AnnSnapshotSecretName, b.key("two", right).Name) }, func() { b.WaitGone(c) }}
		}},
		"the name of a class's Secret for lookups": {"ListSnapshots.secrets", func(b *bed) trouble {
			c, class := b.importInClass(b.key("one", wrong).Name)
			corrected := b.secretKeys("snapshotter-list", b.key("two", right).Name)
			return trouble{c, func() { b.Update(class, func() { class.Parameters = corrected }) }, func() { b.waitReady(c) }}
		}},
		"a group class's parameter": {"CreateVolumeGroupSnapshot.parameters", func(b *bed) trouble {
			g, class := b.group(tier(wrong)(b))
			return trouble{g, func() {
				b.Delete(class)
				class.ObjectMeta, class.Parameters = metav1.ObjectMeta{Name: class.Name}, nil
				b.Create(class)
			}, func() { b.waitGroup(g) }}
		}},
	}
}
