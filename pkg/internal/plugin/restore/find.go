package restore

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// history is what one claim's name has had.
type history struct {
	// holder is the claim that has the name now, if any.
	holder                                     *corev1.PersistentVolumeClaim
	unfinished, endangered, trashed, due, kept []*corev1.PersistentVolume
}

// choose returns the one PV to restore, or "" if there is none. It never guesses between two.
func (h history) choose() (string, error) {
	candidates := h.candidates()
	switch len(candidates) {
	case 0:
		return "", nil
	case 1:
		return candidates[0].Name, nil
	}
	return "", trash.Ambiguous(candidates)
}

// candidates returns the PVs of the first kind that the name has, the most likely to be meant first.
func (h history) candidates() []*corev1.PersistentVolume {
	if len(h.unfinished) > 0 {
		// A reservation may be long forgotten, so it does not go before a volume that is leaving, unless it has swapped that out.
		isSwappedOut := func(pv *corev1.PersistentVolume) bool { return pv.Annotations[wellknown.AnnReplacedBy] != "" }
		endangered := slices.DeleteFunc(slices.Clone(h.endangered), isSwappedOut)
		return onceEach(slices.Concat(h.unfinished, h.trashed, h.due, endangered))
	}
	// A claim that is going does not tell which volume is meant: it may be the empty one that makes way for the old.
	if len(h.endangered) > 0 && h.holder.DeletionTimestamp == nil {
		return h.endangered
	}
	if leaving := slices.Concat(h.trashed, h.due, h.endangered); len(leaving) > 0 || h.holder != nil {
		return leaving
	}
	// One that was put aside on purpose has to be named.
	isPutAside := func(pv *corev1.PersistentVolume) bool { return pv.Annotations[wellknown.AnnRetained] != "" }
	if slices.ContainsFunc(h.kept, isPutAside) {
		return nil
	}
	return h.kept
}

// onceEach leaves out a PV whose stand-in is there too, since the two are one.
func onceEach(pvs []*corev1.PersistentVolume) []*corev1.PersistentVolume {
	return slices.DeleteFunc(slices.Clone(pvs), func(pv *corev1.PersistentVolume) bool {
		standsIn := func(other *corev1.PersistentVolume) bool {
			return other != pv && isStandIn(other) && other.Name == standInName(pv.Name)
		}
		return slices.ContainsFunc(pvs, standsIn)
	})
}

// forRequest leaves a cancellation only what it can undo, if there is any.
func (h history) forRequest(req Request) history {
	if req.Cancel && len(h.unfinished) > 0 {
		return history{holder: h.holder, unfinished: h.unfinished}
	}
	return h
}

// isRestored reports whether the name's claim is bound to a volume that was not made for it.
func (h history) isRestored() bool {
	if h.holder == nil || h.holder.DeletionTimestamp != nil || len(h.unfinished)+len(h.endangered) > 0 {
		return false
	}
	return h.holder.Status.Phase == corev1.ClaimBound && h.holder.Annotations[wellknown.AnnStorageProvisioner] == ""
}

func (c *Cluster) histories(ctx context.Context, namespace string) (map[string]history, error) {
	pvs, err := trash.OfNamespace(ctx, c.Client, namespace)
	if err != nil {
		return nil, err
	}
	claims, err := c.Client.CoreV1().PersistentVolumeClaims(namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	byName, classes := map[string]history{}, map[string]*storagev1.StorageClass{}
	for i, claim := range claims.Items {
		byName[claim.Name] = history{holder: &claims.Items[i]}
	}
	for _, pv := range pvs {
		class := translate.ClassOfVolume(pv)
		if _, read := classes[class]; !read {
			if classes[class], err = c.class(ctx, pv); err != nil {
				return nil, err
			}
		}
		h := byName[pv.Spec.ClaimRef.Name]
		switch stageOf(pv, h.holder, classes[class]) {
		case stageUnfinished:
			h.unfinished = append(h.unfinished, pv)
		case stageTrashed, stageArriving:
			h.trashed = append(h.trashed, pv)
		case stageEndangered:
			h.endangered = append(h.endangered, pv)
		case stageDue:
			h.due = append(h.due, pv)
		case stageKept:
			h.kept = append(h.kept, pv)
		case stageOther:
		}
		byName[pv.Spec.ClaimRef.Name] = h
	}
	return byName, nil
}

// renamedFrom returns the PVs of a deleted claim that an unfinished restore has reserved for another name or namespace.
func (c *Cluster) renamedFrom(ctx context.Context, namespace, name string) ([]*corev1.PersistentVolume, error) {
	pvs, err := trash.OfNamespace(ctx, c.Client, "")
	return slices.DeleteFunc(pvs, func(pv *corev1.PersistentVolume) bool {
		if saved, err := savedIn(pv); err == nil {
			pv = saved
		}
		from, to := notedOrigin(pv), pv.Spec.ClaimRef
		isRenamed := isReserved(pv) && (to.Namespace != namespace || to.Name != name)
		return !isRenamed || from.Namespace != namespace || from.Claim != name
	}), err
}

// VolumeOf returns the PV of a deleted claim, for a request that names none yet.
func (c *Cluster) VolumeOf(ctx context.Context, namespace, name string, req Request) (string, error) {
	byName, err := c.histories(ctx, namespace)
	if err != nil {
		return "", err
	}
	renamed, err := c.renamedFrom(ctx, namespace, name)
	if err != nil {
		return "", err
	}
	h := byName[name]
	h.unfinished = append(h.unfinished, renamed...)
	volume, err := h.forRequest(req).choose()
	switch {
	case volume != "" || err != nil:
		return volume, err
	case len(byName[req.Name].unfinished) > 0:
		return "", reservedElsewhere(byName[req.Name].unfinished[0])
	case h.isRestored():
		return "", fmt.Errorf("pvc/%s in %s is bound to pv/%s, and the trash has no other volume of it",
			name, namespace, h.holder.Spec.VolumeName)
	case len(h.kept) > 0:
		return "", fmt.Errorf("the trash has no volume of pvc/%s in %s, but these are retained; to restore one, name it:%s",
			name, namespace, trash.Lines(h.kept))
	}
	if h.holder != nil && h.holder.Status.Phase == corev1.ClaimLost {
		return "", fmt.Errorf("pvc/%s in %s has lost pv/%s, which was removed by force. The backend may still have its volume: "+
			"`kubectl outrigger audit` lists the volumes that no PV names", name, namespace, h.holder.Spec.VolumeName)
	}
	return "", fmt.Errorf("%w. %s", trash.NoVolume(namespace, name), trash.WithoutPV)
}

// PlanNamespace makes a plan for each claim that has a volume to restore. Its error names those that it has left out.
func (c *Cluster) PlanNamespace(ctx context.Context, namespace string, req Request) (plans []*Plan, _ error) {
	byName, err := c.histories(ctx, namespace)
	if err != nil {
		return nil, err
	}
	var failures []error
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		// Otherwise a second run would swap a restored volume for another in the trash.
		if byName[name].isRestored() || req.Cancel && len(byName[name].unfinished) == 0 {
			continue
		}
		volume, err := byName[name].forRequest(req).choose()
		if volume != "" {
			var plan *Plan
			req.Volume = volume
			if plan, err = c.Plan(ctx, req); err == nil {
				plans = append(plans, plan)
			}
		}
		failures = append(failures, err)
	}
	return plans, errors.Join(failures...)
}
