// Package trash finds the volumes that are in their delete-after period, and changes their deadlines.
package trash

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Entry describes a volume whose claim has been deleted.
type Entry struct {
	Volume    string    `json:"volume"`
	Namespace string    `json:"namespace"`
	Claim     string    `json:"claim"`
	Class     string    `json:"class"`
	Size      string    `json:"size"`
	Created   time.Time `json:"created"`
	Released  time.Time `json:"released,omitzero"`
	DeleteAt  time.Time `json:"deleteAt,omitzero"`
	// Unprotected says that the policy is still Delete. Only Outrigger would keep the volume until DeleteAt, and upstream erases it.
	Unprotected bool `json:"unprotected,omitempty"`
	// SharesWith are a few of the PVs that have or had the same storage. The trash cannot keep its data apart from theirs.
	SharesWith []string `json:"sharesWith,omitempty"`
}

// Describe takes a PV that has a claimRef.
func Describe(pv *corev1.PersistentVolume) Entry {
	e := Entry{
		Volume: pv.Name, Namespace: pv.Spec.ClaimRef.Namespace, Claim: pv.Spec.ClaimRef.Name,
		Class: translate.ClassOfVolume(pv), Size: pv.Spec.Capacity.Storage().String(), Created: pv.CreationTimestamp.UTC(),
		DeleteAt: diagnose.DeleteAt(pv), Unprotected: pv.Annotations[unsettled] != "",
	}
	if released := pv.Status.LastPhaseTransitionTime; released != nil {
		e.Released = released.UTC()
	}
	return e
}

// OfNamespace returns the PVs whose claims are or were in a namespace, or in any if that is "". They are sorted by claim, oldest first.
func OfNamespace(ctx context.Context, client kubernetes.Interface, namespace string) ([]*corev1.PersistentVolume, error) {
	all, err := survey.AllVolumes(ctx, client)
	var found []*corev1.PersistentVolume
	for i := range all {
		if ref := all[i].Spec.ClaimRef; ref != nil && (namespace == "" || ref.Namespace == namespace) {
			found = append(found, &all[i])
		}
	}
	slices.SortStableFunc(found, func(a, b *corev1.PersistentVolume) int {
		x, y := a.Spec.ClaimRef, b.Spec.ClaimRef
		return cmp.Or(cmp.Compare(x.Namespace, y.Namespace), cmp.Compare(x.Name, y.Name), a.CreationTimestamp.Compare(b.CreationTimestamp.Time))
	})
	return found, err
}

// List returns those of them that are in the trash.
func List(ctx context.Context, client kubernetes.Interface, namespace string) ([]*corev1.PersistentVolume, error) {
	all, err := OfNamespace(ctx, client, namespace)
	for i := 0; i < len(all) && err == nil; i++ {
		all[i], _, err = settle(ctx, client, all[i])
	}
	return slices.DeleteFunc(all, func(pv *corev1.PersistentVolume) bool { return !cluster.IsTrashed(pv) }), err
}

// Find returns the PV that a target means: one that the command takes, or that of a deleted claim in the trash.
func Find(ctx context.Context, client kubernetes.Interface, target diagnose.Ref, takes Takes) (*corev1.PersistentVolume, error) {
	if target.Kind == diagnose.Volumes {
		pv, err := client.CoreV1().PersistentVolumes().Get(ctx, target.Name, metav1.GetOptions{})
		if err == nil {
			pv, _, err = settle(ctx, client, pv)
		}
		if err == nil && !takes(pv) {
			return nil, NotInTrash(pv)
		}
		return pv, err
	}
	all, err := List(ctx, client, target.Namespace)
	found := slices.DeleteFunc(all, func(pv *corev1.PersistentVolume) bool { return pv.Spec.ClaimRef.Name != target.Name })
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, NoVolume(target.Namespace, target.Name)
	case len(found) > 1:
		return nil, Ambiguous(found)
	}
	return found[0], nil
}

// NoVolume is the error for a claim's name that no PV in the trash has.
func NoVolume(namespace, claim string) error {
	return fmt.Errorf("the trash has no volume of pvc/%s in %s; `kubectl outrigger trash list -A` shows what it has", claim, namespace)
}

// WithoutPV says what has become of a volume whose PV is gone.
const WithoutPV = "A volume whose PV had the policy Delete and has gone is gone too, and only a snapshot or a backup has its data. " +
	"With the policy Retain the backend still has it: `kubectl outrigger audit` lists the volumes that no PV names"

// NotInTrash is the error for a PV that is elsewhere.
func NotInTrash(pv *corev1.PersistentVolume) error {
	return fmt.Errorf("pv/%s is not in the trash: it is %s, with policy %s", pv.Name, pv.Status.Phase, pv.Spec.PersistentVolumeReclaimPolicy)
}

// Ambiguous is the error for a claim's name that several PVs have.
func Ambiguous(candidates []*corev1.PersistentVolume) error {
	ref := candidates[0].Spec.ClaimRef
	return fmt.Errorf("pvc/%s in %s has had %d volumes; name the PV that you mean:%s", ref.Name, ref.Namespace, len(candidates),
		Lines(candidates))
}

// Lines puts each PV on a new line of its own.
func Lines(pvs []*corev1.PersistentVolume) string {
	var out strings.Builder
	for _, pv := range pvs {
		e := Describe(pv)
		fmt.Fprintf(&out, "\n  pv/%s  %s  created %s", e.Volume, e.Size, e.Created.Format(time.RFC3339))
		if !e.Released.IsZero() {
			fmt.Fprintf(&out, "  released %s", e.Released.Format(time.RFC3339))
		}
	}
	return out.String()
}

// Takes reports whether a command works on a PV. One that it takes has a claimRef, or its marks would not count.
type Takes func(pv *corev1.PersistentVolume) bool

// Change returns what a command does to a PV in the trash.
type Change func(pv *corev1.PersistentVolume) (mark.Change, error)

// CanKeep reports whether a PV's volume waits for its deletion: in the trash, or for another's.
func CanKeep(pv *corev1.PersistentVolume) bool { return cluster.IsTrashed(pv) || mark.IsSuperseded(pv) }

// Keep ends either wait, so that the volume is never deleted.
func Keep(pv *corev1.PersistentVolume) (mark.Change, error) {
	if pv.DeletionTimestamp != nil {
		return nil, fmt.Errorf("pv/%s has itself been deleted, so it cannot be kept as it is; `kubectl outrigger restore pv/%[1]s` saves it",
			pv.Name)
	}
	change := places.Unmark(pv)
	change[wellknown.AnnRetained] = new(wellknown.RetainedByAdministrator)
	// With another reason the names hold nothing, and still tell whose data the storage may have.
	delete(change, wellknown.AnnSupersededBy)
	return change, nil
}

// Extend moves the deadline, or the present if that is later.
func Extend(by time.Duration) Change {
	return func(pv *corev1.PersistentVolume) (mark.Change, error) {
		deadline := diagnose.DeleteAt(pv)
		if deadline.Before(time.Now()) {
			deadline = time.Now().Add(time.Second)
		}
		return deleteAt(deadline.Add(by)), nil
	}
}

// Purge ends the wait. It leaves the deletion to the sidecar, which first looks for a PV that needs the storage.
func Purge(*corev1.PersistentVolume) (mark.Change, error) {
	// This machine's clock may be ahead of the sidecar's.
	return deleteAt(time.Now().Add(-time.Hour)), nil
}

func deleteAt(deadline time.Time) mark.Change {
	return mark.Change{wellknown.AnnDeleteAt: new(deadline.UTC().Format(time.RFC3339))}
}

// Apply changes a PV that the command still takes, for the same claim. The sidecar's write at
// the deadline has the same precondition, so exactly one of the two wins.
func Apply(
	ctx context.Context, client kubernetes.Interface, seen *corev1.PersistentVolume, takes Takes, change Change,
) (changed *corev1.PersistentVolume, err error) {
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		pv, err := client.CoreV1().PersistentVolumes().Get(ctx, seen.Name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		pv, annotations, err := settle(ctx, client, pv)
		switch {
		case err != nil:
			return err
		case !takes(pv):
			return NotInTrash(pv)
		case pv.UID != seen.UID || pv.Spec.ClaimRef.UID != seen.Spec.ClaimRef.UID:
			return fmt.Errorf("pv/%s has had another claim meanwhile; look at it again", pv.Name)
		}
		more, err := change(pv)
		if err != nil {
			return err
		}
		maps.Copy(annotations, more)
		patch := cluster.VolumePatch{Metadata: cluster.Metadata{ResourceVersion: pv.ResourceVersion, Annotations: annotations}}
		patch.Spec = &cluster.VolumeSpec{Policy: corev1.PersistentVolumeReclaimRetain}
		changed, err = (&cluster.Cluster{Client: client}).PatchVolume(ctx, pv, patch)
		return err
	})
	return changed, err
}

// Fate is what has become of a purged PV.
type Fate int

// The fates.
const (
	Waiting Fate = iota
	Deleted
	// Spared is retained for good, because of a sign that it shares its storage.
	Spared
	// Superseded is retained for as long as another PV needs its storage.
	Superseded
	// Left is retained for good, because its storage may hold the data of a PV that is gone.
	Left
	// Inherited has lost its PV and not its data, because another PV has the very same volume.
	Inherited
)

// Outcome is a fate, and the other PV that it is due to, if any.
type Outcome struct {
	Fate  Fate
	Other string
}

// Watcher finds out what becomes of purged PVs.
type Watcher struct {
	Volumes typedcorev1.PersistentVolumeInterface
	// Before was read before the purge, since a claim that comes after a deletion can get the same storage.
	Before *places.Index
}

// Await returns Waiting if the time runs out.
func (w Watcher) Await(ctx context.Context, purged *corev1.PersistentVolume, until time.Time) (Outcome, error) {
	for {
		outcome, err := w.look(ctx, purged)
		if err != nil || outcome.Fate != Waiting || time.Now().After(until) || !syncx.Sleep(ctx, 250*time.Millisecond) {
			return outcome, err
		}
	}
}

func (w Watcher) look(ctx context.Context, purged *corev1.PersistentVolume) (Outcome, error) {
	pv, err := survey.Find(ctx, w.Volumes.Get, purged.Name)
	switch {
	case err != nil:
		return Outcome{}, err
	case pv == nil:
		return w.afterRemoval(ctx, purged)
	case pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedMaybeShared && !mark.IsLeaving(pv):
		return Outcome{Fate: Spared}, nil
	case mark.IsSuperseded(pv):
		return w.follow(ctx, pv, map[string]bool{pv.Name: true})
	}
	return Outcome{}, nil
}

// afterRemoval tells a PV whose volume was deleted from one that went without a call.
func (w Watcher) afterRemoval(ctx context.Context, purged *corev1.PersistentVolume) (Outcome, error) {
	for _, name := range slices.Concat(w.Before.Needers(purged), places.Marked(purged)) {
		other, err := survey.Find(ctx, w.Volumes.Get, name)
		if err != nil {
			return Outcome{}, err
		}
		if other != nil && stays(other) {
			return Outcome{Inherited, name}, nil
		}
	}
	return Outcome{Fate: Deleted}, nil
}

// follow goes from a superseded PV to those that it waits for. It returns Waiting if all of them are about to be deleted.
func (w Watcher) follow(ctx context.Context, pv *corev1.PersistentVolume, seen map[string]bool) (Outcome, error) {
	for _, name := range places.Marked(pv) {
		if seen[name] {
			continue
		}
		seen[name] = true
		var outcome Outcome
		other, err := survey.Find(ctx, w.Volumes.Get, name)
		switch {
		case err != nil:
		case other == nil:
			outcome, err = w.confirmLeft(ctx, pv, name)
		case mark.IsSuperseded(other):
			outcome, err = w.follow(ctx, other, seen)
		case stays(other):
			outcome = Outcome{Superseded, name}
		}
		if err != nil || outcome.Fate != Waiting {
			return outcome, err
		}
	}
	return Outcome{}, nil
}

// confirmLeft reads a PV again after one that it names was found gone: the sidecar takes a name out before it lets that PV go.
func (w Watcher) confirmLeft(ctx context.Context, pv *corev1.PersistentVolume, gone string) (Outcome, error) {
	now, err := survey.Find(ctx, w.Volumes.Get, pv.Name)
	if now != nil && slices.Contains(mark.Of(now).SupersededBy, gone) {
		return Outcome{Left, gone}, nil
	}
	return Outcome{}, err
}

// stays reports whether a PV stays for longer than a purge waits.
func stays(pv *corev1.PersistentVolume) bool {
	standing := translate.StandingOf(pv, nil, time.Now())
	return standing == sharing.Kept || standing == sharing.Trashed
}
