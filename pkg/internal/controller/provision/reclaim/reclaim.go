// Package reclaim is the provisioner's work on PVs: their finalizer, their delete-after period
// and their deletion. decide.go says which step a PV needs, and reconcile takes it:
//
//   - delete.go deletes a volume and its PV, once confirm.go has proved that nothing uses it.
//   - keep.go has the PVs that are kept for now: in the trash, or because another needs their storage.
//   - successor.go is what a claim asks before it moves into storage that an earlier volume may have.
//
// All three ask places.go which PVs share their storage, and marks.go writes that on the PVs.
package reclaim

import (
	"context"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Records is what reclaiming needs to know of the volumes that are being created.
type Records interface {
	// LockVolume keeps the creation and the deletion of one volume name apart.
	LockVolume(ctx context.Context, name string) (unlock func(), err error)
	// CloseDurably makes sure that no journal holds a record for a PV's volume. After a crash, it would bring the PV back.
	CloseDurably(ctx context.Context, pv *corev1.PersistentVolume, since time.Time) error
	// AwaitLateCreate returns nil unless a CreateVolume for a PV's volume could still land.
	AwaitLateCreate(pv *corev1.PersistentVolume) error
}

// Driver makes a term's calls.
type Driver interface {
	Ready() error
	DeleteVolume(ctx context.Context, handle string, secrets map[string]string, migrated bool) error
}

// Config describes a Reclaimer.
type Config struct {
	Env      *role.Env
	Driver   Driver
	Library  *library.Adapter
	Records  Records
	Turns    *turn.Gate
	Reporter *report.Reporter
	Settings translate.Settings
	Metrics  *library.Metrics
	// OnTurn wakes the claims that await a topic.
	OnTurn func(topic string)
	// OnDelete is told of each PV before this process tries to delete its volume.
	OnDelete func(*corev1.PersistentVolume)
	// Retained and GivenUp count the volumes that are kept with a PV and without one.
	Retained, GivenUp prometheus.Counter
}

// Reclaimer works for one term.
type Reclaimer struct {
	Config
	Queue   *queue.Queue[string]
	cluster *cluster.Cluster
	places  places
	notes   *notebook
	marks   *marker
	deleter *deleter
	keeper  *keeper
	// inherit tells the gate, before any call of this term, of the deletions that the last leader may have begun.
	inherit func()
}

// New returns a Reclaimer whose queue has not started.
func New(cfg Config) *Reclaimer {
	env, c := cfg.Env, cfg.Env.Cluster
	r := &Reclaimer{Config: cfg, cluster: c, places: places{c, cfg.Settings}, notes: &notebook{cluster: c}}
	r.inherit = sync.OnceFunc(r.inheritDeletions)
	r.Queue = role.NewQueue(env, queue.Config[string]{
		Name: "volumes", Reconcile: r.reconcile, OnError: r.report, RetryOn: env.Driver.OnChange,
		Group: func(name string) string { return cluster.NamespaceOf(c.Volumes.Get(name)) },
		Class: func(name string) string { return cluster.ClassNameOf(c.Volumes.Get(name)) },
	})
	r.marks = &marker{cluster: c, places: r.places, announce: announcer{cfg.Reporter, c.Scope.Handle, cfg.Retained, cfg.GivenUp}}
	r.deleter = &deleter{
		cluster: c, places: r.places, notes: r.notes, marks: r.marks,
		checks: checks{cluster: c, inUse: env.InUse, records: cfg.Records, nextStep: r.nextStep},
		calls:  env.Calls(), driver: cfg.Driver, turns: cfg.Turns, records: cfg.Records, dependents: &env.InUse.Dependents,
		reporter: cfg.Reporter, metrics: cfg.Metrics, onDelete: cfg.OnDelete, dueSince: r.Queue.Due,
	}
	r.keeper = &keeper{
		cluster: c, places: r.places, notes: r.notes, marks: r.marks,
		announce: r.marks.announce, turns: cfg.Turns, setFinalizer: r.deleter.SetFinalizer,
	}
	return r
}

func (r *Reclaimer) inheritDeletions() {
	for _, pv := range r.cluster.Volumes.ByIndex(cluster.Due) {
		if r.cluster.Scope.Owns(pv) && decideLeaving(pv, r.cluster.ClassOf(pv)) == stepDelete {
			r.Turns.Inherit(r.places.deletionOf(pv))
		}
	}
}

// HasWork reports whether a PV, which may be nil, needs anything from this driver's provisioner.
func (r *Reclaimer) HasWork(pv *corev1.PersistentVolume) bool {
	return pv != nil && r.cluster.Scope.Owns(pv) && r.nextStep(pv) != stepNone
}

func (r *Reclaimer) nextStep(pv *corev1.PersistentVolume) step {
	return decide(pv, r.cluster.ClassOf(pv), r.Settings)
}

// StillHasVolume is false for a PV that will see no further DeleteVolume, and only waits for its own removal.
// A volume that is made with its handle meanwhile is not that PV's.
func (r *Reclaimer) StillHasVolume(pv *corev1.PersistentVolume) bool {
	isLetGo := isDue(pv) && isGoing(pv)
	return !isLetGo && !r.notes.of(pv).volumeDeleted
}

// Run implements role.Queue.
func (r *Reclaimer) Run(acceptCtx, callCtx context.Context) {
	r.inherit()
	r.Queue.Run(acceptCtx, callCtx)
}

// WarnRetained tells of a volume that was given the policy Retain instead of being deleted.
func (r *Reclaimer) WarnRetained(ctx context.Context, pv *corev1.PersistentVolume, message string) {
	r.marks.announce.warnRetained(ctx, pv, message)
}

func (r *Reclaimer) reconcile(ctx context.Context, name string) error {
	unlock, err := r.Records.LockVolume(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	pv := r.cluster.Volumes.Get(name)
	if r.HasWork(pv) && !r.notes.of(pv).pvDeleted {
		if err := r.take(ctx, r.nextStep(pv), pv); err != nil {
			return err
		}
	}
	r.Reporter.Resolve(subject(name))
	r.Reporter.Recheck(name) // the work can end with a class, and so without a change of the PV
	return nil
}

func (r *Reclaimer) take(ctx context.Context, next step, pv *corev1.PersistentVolume) error {
	switch next {
	case stepFixFinalizer:
		// The library calls SetFinalizer.
		return r.Library.SyncVolume(ctx, pv, r.deleter)
	case stepDelete:
		return r.deleteUnlessNeeded(ctx, pv)
	case stepEnterTrash:
		return r.keeper.enterTrash(ctx, pv)
	case stepWaitInTrash:
		return r.keeper.waitInTrash(ctx, pv)
	case stepWaitSuperseded:
		return r.keeper.waitSuperseded(ctx, pv)
	case stepClearMarks:
		return r.keeper.clearMarks(ctx, pv)
	case stepWritePath:
		return r.writePath(ctx, pv)
	case stepWarnClaim:
		return r.warnClaim(pv)
	case stepExplainStuck:
		return queue.Waitf("the PV was deleted while %s, and only a Released volume is deleted", pv.Status.Phase).
			WithHint("Set its reclaim policy to Retain to let the PV go and keep the data")
	default:
		return nil
	}
}

// deleteUnlessNeeded marks a due PV whose storage another needs before it waits for anything, since upstream would not wait.
func (r *Reclaimer) deleteUnlessNeeded(ctx context.Context, pv *corev1.PersistentVolume) error {
	if r.places.judge(pv).Step == sharing.Supersede && !r.notes.of(pv).volumeDeleted {
		return lookAgain(r.marks.review(ctx, pv))
	}
	// The library calls DeleteVolume and DeletePV.
	err := r.Library.SyncVolume(ctx, pv, r.deleter)
	if err != nil {
		r.notes.update(pv, func(n *notes) { n.tried = true })
		r.wakeSuccessors(pv)
	}
	return err
}

func (r *Reclaimer) writePath(ctx context.Context, pv *corev1.PersistentVolume) error {
	var parameters map[string]string
	if class := r.cluster.ClassOf(pv); class != nil {
		parameters = class.Parameters
	}
	annotations := map[string]*string{}
	for key, value := range mark.OfPath(r.places.describe(pv).Place.Path, parameters) {
		annotations[key] = &value
	}
	return cluster.IgnoreNotFound(r.cluster.PatchVolumeMetadata(ctx, pv, cluster.Metadata{Annotations: annotations}))
}

func subject(name string) string { return "volume/" + name }

func (r *Reclaimer) report(ctx context.Context, name string, err error, retry time.Duration) {
	pv := r.cluster.Volumes.Get(name)
	if pv == nil {
		return
	}
	if queue.IsFailure(err) && r.nextStep(pv) == stepDelete {
		r.Metrics.DeleteFailed(pv.Spec.StorageClassName)
	}
	r.Reporter.Report(ctx, subjectOf(pv), err, retry)
}

func subjectOf(pv *corev1.PersistentVolume) report.Subject {
	return report.Subject{
		Key: subject(pv.Name), Objects: []corev1.ObjectReference{report.Volume(pv)}, Volume: pv.Name,
		Failed: wellknown.ReasonVolumeFailedDelete, Waiting: wellknown.ReasonVolumeDelete,
	}
}

// Waiting lists the PVs whose volumes are due for deletion.
func Waiting(c *cluster.Cluster) (subjects []report.Subject) {
	for _, pv := range c.Volumes.ByIndex(cluster.Due) {
		if c.Scope.Owns(pv) {
			subjects = append(subjects, subjectOf(pv))
		}
	}
	return subjects
}

// notebook holds what this term knows of each PV and the cache does not show.
type notebook struct {
	cluster *cluster.Cluster
	byUID   syncx.Map[types.UID, notes]
}

type notes struct {
	volumeDeleted, pvDeleted bool
	// awaited is when a claim began to wait for its deletion, and tried says that this has failed or itself waits.
	awaited time.Time
	tried   bool
}

func (n *notebook) of(pv *corev1.PersistentVolume) notes { return n.byUID.Get(pv.UID) }

// update changes what is known of a PV, for as long as it is in the cache.
func (n *notebook) update(pv *corev1.PersistentVolume, change func(*notes)) {
	n.byUID.Update(pv.UID, change)
	// In this order, so that a note cannot outlive a PV that leaves the cache just now.
	if cached := n.cluster.Volumes.Get(pv.Name); cached == nil || cached.UID != pv.UID {
		n.byUID.Delete(pv.UID)
	}
}

// KeepSecrets keeps the Secret that deleting each volume would need. The policy does
// not matter: a PV in the trash is Retain, and any PV can be set to Delete after its namespace has gone.
func KeepSecrets(c *cluster.Cluster) {
	cluster.KeepSecrets(c, c.Volumes, func(pv *corev1.PersistentVolume) *corev1.SecretReference {
		if !c.Scope.Owns(pv) {
			return nil
		}
		ref, _ := translate.DeletionSecret(pv, c.ClassOf(pv)) // the deletion reports the error
		return ref
	})
}
