package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

const otherDriver = "other.csi.test"

func zone(node int) string { return fmt.Sprint("zone-", node%3) }

// ordinaryNode has about as much in it as a kubelet reports.
func (b *bench) ordinaryNode(i int) *corev1.Node {
	node := b.s.NewNode(fmt.Sprint("node-", i), zone(i))
	node.Labels[corev1.LabelArchStable], node.Labels[corev1.LabelOSStable] = "amd64", "linux"
	node.Labels[corev1.LabelTopologyZone], node.Labels[corev1.LabelInstanceTypeStable] = zone(i), "standard-8"
	status := &node.Status
	status.Capacity = corev1.ResourceList{
		"cpu":    resource.MustParse("8"),
		"memory": resource.MustParse("32Gi"),
		"pods":   resource.MustParse("110"),
	}
	status.Addresses = []corev1.NodeAddress{{Type: corev1.NodeHostName, Address: node.Name}}
	status.NodeInfo = corev1.NodeSystemInfo{
		KernelVersion:   "6.12.0",
		KubeletVersion:  "v1.34.3",
		OperatingSystem: "linux",
		Architecture:    "amd64",
	}
	for _, kind := range []corev1.NodeConditionType{corev1.NodeMemoryPressure, corev1.NodeDiskPressure, corev1.NodePIDPressure} {
		status.Conditions = append(status.Conditions, corev1.NodeCondition{
			Type:               kind,
			Status:             corev1.ConditionFalse,
			Reason:             "No" + string(kind),
			LastHeartbeatTime:  metav1.Now(),
			LastTransitionTime: metav1.Now(),
		})
	}
	for image := range 30 {
		name := fmt.Sprint("images.example.com/team/service-", image)
		status.Images = append(status.Images, corev1.ContainerImage{
			Names: []string{fmt.Sprintf("%s@sha256:%x", name, sha256.Sum256([]byte(name))), name + ":v1.2.3"}, SizeBytes: 200 << 20,
		})
	}
	return node
}

// largeCluster writes bound, attached and mounted volumes as upstream's sidecars and Kubernetes
// would have left them. Those of one node in every so many are the contender's driver's.
func (b *bench) largeCluster(every int) {
	driver := func(i int) string {
		if i%b.nodes%every == 0 {
			return b.s.DriverName
		}
		return otherDriver
	}
	nodes := make([]*corev1.Node, b.nodes)
	b.each(b.s.T.Context(), b.nodes, func(ctx context.Context, n int) error {
		node := b.ordinaryNode(n)
		for i := n; i < b.seeded; i += b.nodes {
			name := corev1.UniqueVolumeName("kubernetes.io/csi/" + driver(i) + "^" + handle(i))
			node.Status.VolumesInUse = append(node.Status.VolumesInUse, name)
			node.Status.VolumesAttached = append(node.Status.VolumesAttached, corev1.AttachedVolume{Name: name})
		}
		nodes[n] = node
		if _, err := b.s.Client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{}); err != nil {
			return err
		}
		_, err := b.s.Client.StorageV1().CSINodes().Create(ctx, b.s.NewCSINode(node), metav1.CreateOptions{})
		return err
	})
	originals := make([]original, min(b.nodes, b.seeded))
	b.each(b.s.T.Context(), len(originals), func(ctx context.Context, i int) error {
		originals[i].number = i
		return b.seedVolume(ctx, &originals[i], driver(i), nodes[i])
	})
	b.each(b.s.T.Context(), b.seeded-len(originals), func(ctx context.Context, copied int) error {
		i := len(originals) + copied
		return originals[i%b.nodes].copyAs(ctx, b.s, i)
	})
	b.checkSeeded()
}

// checkSeeded fails unless the API server can read every copy.
func (b *bench) checkSeeded() {
	list, err := b.s.Client.CoreV1().PersistentVolumes().List(b.s.Ctx, metav1.ListOptions{})
	b.s.Must(err)
	if len(list.Items) != b.seeded {
		b.s.T.Fatalf("the API server has %d of %d volumes", len(list.Items), b.seeded)
	}
}

func (b *bench) seedVolume(ctx context.Context, o *original, driver string, node *corev1.Node) error {
	i := o.number
	s, class := b.s, b.class.Name
	if driver == otherDriver {
		class = "other"
	}
	// A real name holds the claim's UID, which is not known yet; this one is as long.
	pvName := "pvc-00000000-0000-4000-8000-" + serial(i)
	claim := s.NewClaim("seeded-"+serial(i), nil)
	claim.Spec.StorageClassName, claim.Spec.VolumeName = &class, pvName
	claim.Labels = map[string]string{"team": team}
	claim.Annotations = map[string]string{
		"pv.kubernetes.io/bind-completed": "yes", "pv.kubernetes.io/bound-by-controller": "yes",
		wellknown.AnnStorageProvisioner: driver, wellknown.AnnBetaStorageProvisioner: driver,
	}
	claim, err := write(ctx, s.Client.CoreV1().PersistentVolumeClaims(s.Namespace), claim, func(c *corev1.PersistentVolumeClaim) {
		c.Status = corev1.PersistentVolumeClaimStatus{
			Phase:       corev1.ClaimBound,
			AccessModes: c.Spec.AccessModes,
			Capacity:    c.Spec.Resources.Requests,
		}
	})
	if err != nil {
		return err
	}

	if b.scenario.usesAllRoles() {
		if err := errors.Join(b.seedPod(ctx, o, claim, node), b.seedSnapshot(ctx, o, claim)); err != nil {
			return err
		}
	}

	pv := s.NewPV("", handle(i))
	pv.ObjectMeta = metav1.ObjectMeta{
		Name:       pvName,
		Finalizers: []string{wellknown.FinalizerProvisioner, wellknown.AttacherFinalizer(driver)},
		Annotations: map[string]string{
			wellknown.AnnProvisionedBy:           driver,
			wellknown.AnnDeletionSecretName:      "",
			wellknown.AnnDeletionSecretNamespace: "",
		},
	}
	if b.scenario.usesFeatures() {
		pv.Annotations[wellknown.AnnApplied] = fmt.Sprintf(`{"values":{"team":%q}}`, team)
	}
	pv.Spec.StorageClassName, pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.CSI.Driver = class, corev1.PersistentVolumeReclaimDelete, driver
	pv.Spec.CSI.VolumeAttributes = map[string]string{
		"backend": "test",
		"storage.kubernetes.io/csiProvisionerIdentity": "1700000000000-1234-" + driver,
	}
	pv.Spec.ClaimRef = &corev1.ObjectReference{
		APIVersion: "v1",
		Kind:       "PersistentVolumeClaim",
		Namespace:  claim.Namespace,
		Name:       claim.Name,
		UID:        claim.UID,
	}
	pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{
		{
			MatchExpressions: []corev1.NodeSelectorRequirement{
				{Key: s.ZoneKey, Operator: corev1.NodeSelectorOpIn, Values: []string{node.Labels[s.ZoneKey]}},
			},
		},
	}}}
	pv, err = write(ctx, s.Client.CoreV1().PersistentVolumes(), pv, func(pv *corev1.PersistentVolume) { pv.Status.Phase = corev1.VolumeBound })
	if err != nil {
		return err
	}

	va := s.NewAttachment(pv, node)
	va.Name = attachmentName(i)
	va.Spec.Attacher, va.Labels, va.Finalizers = driver, nil, []string{wellknown.AttacherFinalizer(driver)}
	va.Annotations = map[string]string{wellknown.AnnNodeID: harness.NodeID(node)}
	va, err = write(ctx, s.Client.StorageV1().VolumeAttachments(), va, func(va *storagev1.VolumeAttachment) {
		va.Status = storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: map[string]string{"device": "/dev/test/" + handle(i)}}
	})
	if err != nil {
		return err
	}
	return errors.Join(
		o.keep(ctx, s, "persistentvolumeclaims/"+s.Namespace, claim),
		o.keep(ctx, s, "persistentvolumes", pv),
		o.keep(ctx, s, "volumeattachments", va))
}

type writer[O harness.Object] interface {
	Create(context.Context, O, metav1.CreateOptions) (O, error)
	UpdateStatus(context.Context, O, metav1.UpdateOptions) (O, error)
}

// write creates an object and then its status.
func write[O harness.Object](ctx context.Context, client writer[O], o O, setStatus func(O)) (O, error) {
	o, err := client.Create(ctx, o, metav1.CreateOptions{})
	if err != nil {
		return o, err
	}
	setStatus(o)
	return client.UpdateStatus(ctx, o, metav1.UpdateOptions{})
}
