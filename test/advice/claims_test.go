package advice_test

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

func named(pv *volume) func(*claim) { return func(c *claim) { c.Spec.VolumeName = pv.Name } }

func rowsOfClaims() []row {
	return []row{
		{step: "nameAClass", code: "NoClass", play: func(b *bed) (string, func()) {
			b.sidecar()
			// No other scenario's PV is as large.
			c := b.Claim("data", nil, harness.Size("9Ti"), func(c *claim) { c.Spec.StorageClassName = nil })
			return "pvc/data", func() { b.Patch(c, `{"spec":{"storageClassName":"`+b.Class("fast").Name+`"}}`) }
		}},
		{step: "createClass", code: "ClassMissing", play: func(b *bed) (string, func()) {
			b.sidecar()
			const name = "unlike-any-other-class"
			b.Claim("data", b.NewClass(name))
			return "pvc/data", func() { b.Class(name) }
		}},
		{step: "correctClassName", code: "ClassMissing", play: func(b *bed) (string, func()) {
			b.sidecar()
			return "pvc/data", b.recreate(b.Claim("data", b.NewClass("fsat")), b.Class("fast"))
		}},
		{step: "correctProvisioner", code: "ProvisionerUnknown", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.Node("n1", "")
			b.Claim("data", b.Class("fast", func(c *class) { c.Provisioner += "m" }))
			return "pvc/data", func() { b.ReplaceClass("fast") }
		}},
		{step: "installProvisioner", code: "ProvisionerUnknown", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.Claim("data", b.Class("fast", func(c *class) { c.Provisioner = "absent.example.org" }))
			return "pvc/data" + b.later(), func() { b.ReplaceClass("fast") }
		}},
		{step: "createStaticVolume", code: "WaitingForStaticVolume", play: func(b *bed) (string, func()) {
			manual := b.Class("manual", func(c *class) { c.Provisioner = "kubernetes.io/no-provisioner" })
			b.Claim("data", manual)
			return "pvc/data", func() { b.write(b.PV("static", func(pv *volume) { pv.Spec.StorageClassName = manual.Name })) }
		}},
		{step: "chooseOtherVolume", code: "VolumeTaken", play: func(b *bed) (string, func()) {
			b.sidecar()
			_, pv := b.filled()
			return "pvc/other", b.recreate(b.Claim("other", b.NewClass("fast"), named(pv)), b.NewClass("fast"))
		}},
		{step: "makeWayForRestore", code: "VolumeTaken", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.Claim("data", b.NewClass("fast"), named(b.trashed()))
			return "pvc/data", then(b.pastes(), b.pastes("restored"))
		}},
		{step: "matchVolume", code: "VolumeMismatch", play: func(b *bed) (string, func()) {
			manual := b.NewClass("manual")
			pv := b.write(b.PV("static", func(pv *volume) { pv.Spec.StorageClassName = manual.Name }))
			return "pvc/data", b.recreate(b.Claim("data", manual, named(pv), harness.Size("5Gi")), manual, named(pv))
		}},
		{step: "askAdministrator", code: "Unknown", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.Claim("data", b.NewClass("fast"))
			return "pvc/data" + b.asTenant(), func() {
				if found := b.explain("pvc/data"); found[0].Code != "ClassMissing" {
					b.T.Errorf("the administrator learns %+v", found)
				}
				b.Class("fast")
			}
		}},
		{step: "recreateVolume", code: "VolumeMissing", play: func(b *bed) (string, func()) {
			c, pv := b.static()
			b.ForceDelete(pv)
			b.WaitFor(c, "to be Lost", func() bool { return c.Status.Phase == corev1.ClaimLost })
			return "pvc/data", func() {
				b.Create(b.NewPV("static", pv.Spec.CSI.VolumeHandle))
				b.WaitBound(c)
			}
		}},
	}
}

// schedule is the scheduler's part.
func (b *bed) schedule(pod *corev1.Pod, node *corev1.Node, c *claim) {
	b.Annotate(c, wellknown.AnnSelectedNode, node.Name)
	b.WaitBound(c)
	binding := &corev1.Binding{ObjectMeta: b.Meta(pod.Name), Target: corev1.ObjectReference{Kind: "Node", Name: node.Name}}
	b.Must(b.Client.CoreV1().Pods(b.Namespace).Bind(b.Ctx, binding, metav1.CreateOptions{}))
	b.Get(pod)
	b.start(pod)
}

func (b *bed) unplacedPod(c *claim) *corev1.Pod { return b.Pod("web", &corev1.Node{}, c) }

// attachedPod has its volume on its node, and has yet to start.
func (b *bed) attachedPod(name string) (*corev1.Pod, *claim, *volume, *corev1.Node) {
	b.sidecar()
	c, pv := b.filled()
	node := b.managedNode("n1")
	pod := b.Pod(name, node, c)
	b.WaitAttached(b.NewAttachment(pv, node))
	return pod, c, pv, node
}

// movedPod waits for a volume that the pod "old" has on another node.
func (b *bed) movedPod() (old, pod *corev1.Pod, oldNode *corev1.Node) {
	old, c, _, oldNode := b.attachedPod("old")
	return old, b.Pod("web", b.managedNode("n2"), c), oldNode
}

func (b *bed) setReady(node *corev1.Node, ready corev1.ConditionStatus) {
	b.UpdateStatus(node, func() { node.Status.Conditions[0].Status = ready })
}

// withoutItsNode returns a claim whose volume is on the node n1, which is gone.
func (b *bed) withoutItsNode() *claim {
	here := corev1.NodeSelectorRequirement{Key: "lvm.example.com/node", Operator: corev1.NodeSelectorOpIn, Values: []string{b.Name("n1")}}
	terms := []corev1.NodeSelectorTerm{{MatchExpressions: []corev1.NodeSelectorRequirement{here}}}
	c, _ := b.static(func(pv *volume) {
		pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
	})
	return c
}

func rowsOfPods() []row {
	return slices.Concat(rowsOfScheduling(), rowsOfMounts(), rowsOfNodes())
}

func rowsOfScheduling() []row {
	late := func(b *bed) *claim {
		b.sidecar()
		return b.Claim("data", b.Class("late", harness.LateBinding))
	}
	return []row{
		{step: "createConsumer", code: "WaitingForConsumer", play: func(b *bed) (string, func()) {
			c := late(b)
			return "pvc/data", func() { b.schedule(b.unplacedPod(c), b.managedNode("n1"), c) }
		}},
		{step: "useNodeSelector", code: "SchedulerBypassed", play: func(b *bed) (string, func()) {
			c, node := late(b), b.managedNode("n1")
			return "pod/web", then(b.deletes(b.Pod("web", node, c)), func() {
				pod := b.NewPod("web", &corev1.Node{}, c)
				pod.Spec.NodeSelector = map[string]string{corev1.LabelHostname: node.Name}
				b.Create(pod)
				b.schedule(pod, node, c)
			})
		}},
		{step: "fitNode", code: "Unschedulable", play: func(b *bed) (string, func()) {
			c := late(b)
			pod := b.unplacedPod(c)
			b.UpdateStatus(pod, func() {
				pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "no nodes"}}
			})
			return "pod/web", func() { b.schedule(pod, b.managedNode("n1"), c) }
		}},
		{step: "findClaim", code: "ClaimMissing", play: func(b *bed) (string, func()) {
			b.sidecar()
			b.trashed()
			pod := b.Pod("web", b.managedNode("n1"), b.NewClaim("data", nil))
			return "pod/web", then(b.pastes("kubectl outrigger restore"), func() {
				b.fix = b.explain("pvc/data")[0].Fix
				b.keeps()
			}, b.starts(pod))
		}},
		{step: "describeWorkload", code: "PodPending", play: func(b *bed) (string, func()) {
			// The test is the workload's controller too.
			pod := b.NewPod("web", b.Node("n1", ""))
			pod.Labels = map[string]string{"app": "web"}
			set := &appsv1.StatefulSet{ObjectMeta: b.Meta("web"), Spec: appsv1.StatefulSetSpec{
				Selector: &metav1.LabelSelector{MatchLabels: pod.Labels},
				Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: pod.Labels}, Spec: pod.Spec},
			}}
			b.Create(set)
			b.warn(set, "StatefulSet", "FailedCreate", "exceeded quota")
			return "statefulset/web", then(b.pastes("exceeded quota"), func() { b.Create(pod) }, b.starts(pod))
		}},
	}
}

func rowsOfMounts() []row {
	return []row{
		{step: "describePod", code: "PodPending", play: func(b *bed) (string, func()) {
			pod, _, _, _ := b.attachedPod("web")
			b.warn(pod, "Pod", "Failed", "no such image")
			return "pod/web", then(b.pastes("no such image"), b.starts(pod))
		}},
		{step: "readNodePlugin", code: "MountFailed", play: func(b *bed) (string, func()) {
			pod, _, pv, _ := b.attachedPod("web")
			b.warn(pod, "Pod", "FailedMount", "cannot mount "+pv.Name)
			return "pod/web", b.starts(pod)
		}},
		{step: "stopOtherPod", code: "AttachedElsewhere", play: func(b *bed) (string, func()) {
			old, pod, _ := b.movedPod()
			return "pod/web", then(b.deletes(old), b.starts(pod))
		}},
		{step: "stopOtherUser", code: "AttachedElsewhere", play: func(b *bed) (string, func()) {
			old, pod, node := b.movedPod()
			b.mount(node)
			b.Delete(old)
			return "pod/web", then(func() { b.UpdateStatus(node, func() { node.Status.VolumesInUse = nil }) }, b.starts(pod))
		}},
		{step: "reviveNode", code: "AttachedElsewhere", play: func(b *bed) (string, func()) {
			old, pod, node := b.movedPod()
			b.setReady(node, corev1.ConditionUnknown)
			return "pod/web", then(func() { b.setReady(node, corev1.ConditionTrue) }, b.deletes(old), b.starts(pod))
		}},
		{step: "fenceNode", code: "AttachedElsewhere", play: func(b *bed) (string, func()) {
			old, pod, node := b.movedPod()
			b.mount(node)
			b.setReady(node, corev1.ConditionUnknown)
			// The pods of such a node are deleted by a controller that does not run here.
			return "pod/web", then(b.pastes(), b.deletes(old), b.starts(pod))
		}},
	}
}

// mount has a node say that it uses the volume with data.
func (b *bed) mount(node *corev1.Node) {
	name := corev1.UniqueVolumeName("kubernetes.io/csi/" + b.DriverName + "^" + b.written[0])
	b.WaitFor(node, "to have the volume", func() bool { return len(node.Status.VolumesAttached) > 0 })
	b.UpdateStatus(node, func() { node.Status.VolumesInUse = []corev1.UniqueVolumeName{name} })
}

func rowsOfNodes() []row {
	return []row{
		{step: "checkNodePlugin", code: "DriverNotOnNode", play: func(b *bed) (string, func()) {
			b.sidecar()
			c, _ := b.filled()
			node := b.NewNode("n1", "", harness.Managed)
			b.Create(node)
			pod := b.Pod("web", node, c)
			return "pod/web", then(b.pastes("web"), func() { b.Create(b.NewCSINode(node)) }, b.starts(pod))
		}},
		{step: "reschedulePod", code: "NodeMissing", play: func(b *bed) (string, func()) {
			b.sidecar()
			c, _ := b.filled()
			return "pod/web", then(b.deletes(b.Pod("web", b.NewNode("gone", ""), c)), func() { b.start(b.Pod("web", b.managedNode("n1"), c)) })
		}},
		{step: "returnNode", code: "NodeLost", play: func(b *bed) (string, func()) {
			b.withoutItsNode()
			return "pvc/data", func() { b.Node("n1", "", func(n *corev1.Node) { n.Labels["lvm.example.com/node"] = n.Name }) }
		}},
		{step: "abandonVolume", code: "NodeLost", play: func(b *bed) (string, func()) {
			b.sidecar()
			c := b.withoutItsNode()
			return "pvc/data", then(b.pastes(), b.deletes(b.unplacedPod(c)), b.recreate(c, b.Class("fast")))
		}},
	}
}
