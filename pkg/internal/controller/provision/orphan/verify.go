package orphan

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Inspector begins inspections.
type Inspector struct {
	cluster   *cluster.Cluster
	inUse     *inuse.Checker
	records   *records.Book
	creator   *volume.Creator
	reclaimer *reclaim.Reclaimer
	successes *successFinder
}

// NewInspector returns an Inspector for one term.
func NewInspector(env *role.Env, book *records.Book, creator *volume.Creator, reclaimer *reclaim.Reclaimer) *Inspector {
	return &Inspector{env.Cluster, env.InUse, book, creator, reclaimer, &successFinder{cluster: env.Cluster}}
}

// Inspect begins the inspection of a record that its claim waits for, or not. Its facts will be no older than due.
func (in *Inspector) Inspect(r *records.Record, claimWaits bool, due time.Time) *Inspection {
	return &Inspection{Inspector: in, record: r, claimWaits: claimWaits, due: due}
}

// Inspection gathers the Facts of one record, during one reconcile.
type Inspection struct {
	*Inspector
	record     *records.Record
	claimWaits bool
	due        time.Time

	// verified says that the caches have been proved current, and that the rest is set.
	verified bool
	// claim is from the API server, and nil if it is gone.
	claim          *corev1.PersistentVolumeClaim
	boundHere      bool
	searchedEvents bool
	// claimsHandle is that of the claim's PV, if that has the record's name. The cache lacks another node's.
	claimsHandle string
}

// Facts makes no request.
func (i *Inspection) Facts() Facts {
	r := i.record
	facts := Facts{Intent: r.Intent.Safeguarded(i.cluster.Classes.Get(r.Intent.Class)), History: r.History, BoundHere: i.boundHere}
	if !i.verified {
		return facts
	}
	facts.Verified = true
	facts.ClaimIsElsewhere = i.isClaimElsewhere()
	facts.NamedAfterClaim = i.isNamedAfterClaim()
	if r.Volume != nil {
		withHandle := i.cluster.VolumesIn(r.Volume.GetVolumeId(), "")
		// A PV that was let go by hand may still have its data, so even one that is going counts here.
		facts.Taken = r.IsTaken(r.Volume.GetVolumeId()) || len(withHandle) > 0
		if uses := i.inUse.Known(i.erased()); len(uses) > 0 {
			facts.Use = uses[0].Because
		}
		isClaimsVolume := i.claimsHandle != "" && i.claimsHandle == r.Volume.GetVolumeId()
		facts.NamedByPV = isClaimsVolume || slices.ContainsFunc(withHandle, i.reclaimer.StillHasVolume)
	}
	return facts
}

func (i *Inspection) isClaimElsewhere() bool {
	here := i.cluster.Scope.Node
	return here != "" && i.cluster.NeedsVolume(i.claim) && cluster.SelectedNode(i.claim) != here
}

// erased is what deleting the record's volume would erase.
func (i *Inspection) erased() inuse.Volume {
	where := i.creator.PlaceOf(i.record)
	return inuse.Volume{Handle: where.Handle, Path: where.Path}
}

// isNamedAfterClaim reports whether the volume's handle is its claim's name. Before a replay that
// would fill it from a source, only the driver's other volumes can tell.
func (i *Inspection) isNamedAfterClaim() bool {
	r := i.record
	switch {
	case r.Volume != nil:
		return place.HandleIsClaimName(r.Volume.GetVolumeId(), r.Claim.Namespace, r.Claim.Name, r.Name)
	case r.Intent.Source == nil || !r.Intent.TellsClaimName():
		return false
	}
	return len(i.cluster.Volumes.ByIndex(cluster.NamedAfterClaim)) > 0
}

// NoteCall follows a CreateVolume. A volume is decided on only after a search of the events in the same reconcile,
// and on a node only after a new look at the claim, which may have gone to another during the call.
func (i *Inspection) NoteCall() {
	isOnNode := i.cluster.Scope.Node != ""
	if i.record.Volume != nil && (!i.searchedEvents || isOnNode) {
		i.verified = false
	}
}

// Verify reads the claim from the API server, and proves the caches current.
func (i *Inspection) Verify(ctx context.Context) (err error) {
	if i.claim, err = i.cluster.LiveClaim(ctx, i.record.ClaimRef()); err != nil {
		return err
	}
	if waits := i.cluster.NeedsVolume(i.claim) && !i.records.Attempts.IsAbandoned(i.record); waits != i.claimWaits {
		return queue.Racef("the cache is about to show a change of the claim")
	}
	if err := i.waitCurrent(ctx); err != nil || i.record.IsClosed() {
		return err
	}
	if err := i.readClaimsPV(ctx); err != nil {
		return err
	}
	if err := i.lookForUse(ctx); err != nil {
		return err
	}
	i.verified = true
	return nil
}

func (i *Inspection) waitCurrent(ctx context.Context) error {
	// A PV that is not in the cache yet would close the record, or at least name its volume.
	var caches errgroup.Group
	caches.Go(func() error { return i.inUse.WaitCurrent(ctx, i.due) })
	caches.Go(func() error { return inuse.ExplainStale("volume", i.cluster.Classes.WaitCurrent(ctx, i.due)) })
	return caches.Wait()
}

// readClaimsPV looks for the PV of the record's name, if the claim names that. If there is one it may be another
// volume's, as when the claim has gone to another node, or its class was given to another provisioner.
func (i *Inspection) readClaimsPV(ctx context.Context) error {
	i.boundHere, i.claimsHandle = false, ""
	if i.claim == nil || i.claim.Spec.VolumeName != i.record.Name {
		return nil
	}
	pv, err := i.cluster.Client.CoreV1().PersistentVolumes().Get(ctx, i.record.Name, metav1.GetOptions{})
	i.boundHere = err != nil
	if err == nil && i.cluster.Scope.Node != "" {
		i.claimsHandle = translate.Handle(pv, i.cluster.Scope.Driver)
	}
	return cluster.IgnoreNotFound(err)
}

// lookForUse looks for a sign that someone has finished the volume: before the first replay, and again once there is a volume.
func (i *Inspection) lookForUse(ctx context.Context) error {
	r := i.record
	nothingNew := r.EventsRead && r.Volume == nil
	if r.MaybeUsed || i.claimWaits || nothingNew {
		return nil
	}
	finished, err := i.successes.wasFinished(ctx, r, i.due)
	if apierrors.IsForbidden(err) {
		// Without election, nothing else could show a provisioner that worked between two starts.
		finished, err = r.Adopted && !i.records.Journal.IsElected(), nil
	}
	if err != nil {
		return err
	}
	r.EventsRead, i.searchedEvents = true, true
	// Another node's success under the same name says nothing of this volume while the claim waits, or once it has another.
	gotAnother := r.Volume != nil && i.claimsHandle != "" && i.claimsHandle != r.Volume.GetVolumeId()
	mayBeUsed := finished && !gotAnother && !i.isClaimElsewhere()
	if mayBeUsed || i.boundHere {
		i.records.NoteUsed(ctx, r)
	}
	return nil
}

const (
	// successesLifetime is how long a search is kept for the records that were due before it.
	successesLifetime = 10 * time.Second
	eventsPerPage     = 1000
)

// successes is one search of a namespace for ProvisioningSucceeded events. etcd reads all of a
// namespace's events for any search, so the records that are due together share one.
type successes struct {
	began time.Time
	// volumes holds, by claim, the name that each event gives, or "" if it gives none. A claim's
	// success under a later name says nothing of an earlier one.
	volumes map[types.UID][]string
}

// successFinder searches namespaces, each under a lock.
type successFinder struct {
	cluster *cluster.Cluster
	locks   syncx.Locks
	latest  syncx.Map[string, *successes]
}

// wasFinished reports whether an event shows that anyone has given a record's claim its volume.
// No event proves nothing: events expire, and go with their namespace.
func (f *successFinder) wasFinished(ctx context.Context, r *records.Record, since time.Time) (bool, error) {
	found, err := f.search(ctx, r.Claim.Namespace, since)
	if err != nil {
		return false, err
	}
	return slices.ContainsFunc(found.volumes[r.Claim.UID], func(name string) bool { return name == "" || name == r.Name }), nil
}

func (f *successFinder) search(ctx context.Context, namespace string, since time.Time) (*successes, error) {
	unlock, err := f.locks.Lock(ctx, namespace)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if last := f.latest.Get(namespace); last != nil && !last.began.Before(since) {
		return last, nil
	}
	found := &successes{began: time.Now(), volumes: map[types.UID][]string{}}
	options := metav1.ListOptions{FieldSelector: "reason=" + wellknown.ReasonProvisioningSucceeded, Limit: eventsPerPage}
	for {
		page, err := f.cluster.Client.CoreV1().Events(namespace).List(ctx, options)
		if err != nil {
			return nil, err
		}
		for i := range page.Items {
			event := &page.Items[i]
			found.volumes[event.InvolvedObject.UID] = append(found.volumes[event.InvolvedObject.UID], event.Annotations[wellknown.AnnVolume])
		}
		if page.Continue == "" {
			break
		}
		options.Continue = page.Continue
	}
	f.latest.Set(namespace, found)
	time.AfterFunc(successesLifetime, func() { f.latest.Delete(namespace) })
	return found, nil
}
