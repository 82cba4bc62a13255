// Package restore gives a volume its claim back, after the claim or the PV was deleted.
//
// One conditional write reserves the PV for the claim's name, with the policy Retain. Kubernetes then binds it to the next claim
// of that name, whoever makes it. The policy comes back only after that, so no failure loses data, and each run goes on from
// what it finds. check.go tries the writes beforehand, save.go stops a deletion that cannot wait, rescue.go makes a deleted PV again,
// and cancel.go goes back.
package restore

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const pollInterval = 250 * time.Millisecond

// Cluster is where restores happen.
type Cluster struct {
	Client kubernetes.Interface
	// OwnerExists reports whether an object is known to exist, and is not being deleted.
	OwnerExists func(ctx context.Context, namespace string, owner metav1.OwnerReference) bool
	// places is read once, by the first plan.
	places *places.Index
}

// Request names a PV and, if they are to differ from the old claim's, the new claim's namespace and name.
type Request struct {
	Volume, Namespace, Name string
	// Replace allows the deletion of a claim that has the name.
	Replace bool
	// Cancel undoes a restore that was interrupted.
	Cancel bool
}

// Result describes a restore.
type Result struct {
	Volume    string                               `json:"volume"`
	Namespace string                               `json:"namespace"`
	Claim     string                               `json:"claim"`
	Policy    corev1.PersistentVolumeReclaimPolicy `json:"policy"`
	// Retained is the value of wellknown.AnnRetained, for a PV whose policy stays Retain.
	Retained string    `json:"retained,omitempty"`
	Replaces *Replaced `json:"replaces,omitempty"`
	// Undoes are the other PVs that an unfinished restore has reserved for the name.
	Undoes []string `json:"undoes,omitempty"`
	// SharesWith are a few of the PVs that have or had the same storage. The claim then gets what is there now, not its old data.
	SharesWith []string `json:"sharesWith,omitempty"`
	// Rescued says that the claim was never deleted, and only its PV was made again.
	Rescued bool `json:"rescued,omitempty"`
	// MayBeGone says that the driver may have deleted the volume already.
	MayBeGone bool     `json:"mayBeGone,omitempty"`
	Cancelled bool     `json:"cancelled,omitempty"`
	Notes     []string `json:"notes,omitempty"`
}

// Plan is a restore that has changed nothing yet.
type Plan struct {
	Result
	cluster *Cluster
	pv      *corev1.PersistentVolume
	want    *corev1.PersistentVolumeClaim
	// path has the annotations that tell the volume's path, if only its old claim's name does that so far.
	path map[string]string
	// at is the PV's stage, and from the UID in its claimRef, when the plan was made.
	at   stage
	from types.UID
	// standIn is that of an interrupted rescue. Until that is finished, pv can be the PV that it is to make.
	standIn *corev1.PersistentVolume
	// holder is the claim that had the name when the plan was made, if any.
	holder *corev1.PersistentVolumeClaim
	// createsNamespace says that the claim's old namespace is gone or going.
	createsNamespace bool
	// displaced says that the claim in Replaces has been deleted.
	displaced bool
	// reserved says that this run has reserved the PV.
	reserved bool
	// refused is why the plan cannot be carried out. Only one whose volume has to be saved all the same is returned with that.
	refused error
}

// Plan only reads. What it returns has to pass Check.
func (c *Cluster) Plan(ctx context.Context, req Request) (*Plan, error) {
	p := &Plan{cluster: c, Result: Result{Volume: req.Volume}}
	if err := p.findVolume(ctx); err != nil {
		return nil, err
	}
	at, own, err := p.look(ctx)
	p.MayBeGone = p.wasExposed(own)
	switch {
	case err != nil:
		return nil, err
	case req.Cancel:
		return p, p.planCancel(at, own)
	case at == stageOther:
		return nil, refusal(p.pv)
	}
	p.at, p.from = at, p.pv.Spec.ClaimRef.UID
	if c.places == nil {
		if c.places, err = survey.Places(ctx, c.Client); err != nil {
			return nil, fmt.Errorf("looking for PVs with the storage of pv/%s: %w", p.Volume, err)
		}
	}
	p.SharesWith = slices.DeleteFunc(c.places.Sharers(p.pv), func(name string) bool { return name == standInName(p.Volume) })
	isInDoubt := p.pv.Annotations[wellknown.AnnMaybeDeleted] != ""
	p.MayBeGone = p.MayBeGone || isInDoubt || at == stageDue || at == stageArriving && c.upstreamMayDelete(ctx, p.pv)
	p.Rescued = isOriginal(p.pv, own) && (p.pv.DeletionTimestamp != nil || isReserved(p.pv))
	if p.refused = p.planWrites(ctx, req); p.refused != nil && !p.isExposed() {
		return nil, p.refused
	}
	return p, nil
}

func (p *Plan) planWrites(ctx context.Context, req Request) (err error) {
	p.planClaim(ctx, req)
	if err := p.checkName(); err != nil {
		return err
	}
	if err := p.planNamespace(ctx); err != nil {
		return err
	}
	if err := p.planPolicy(ctx); err != nil {
		return err
	}
	if err := p.planReplacement(ctx, req); err != nil {
		return err
	}
	p.Undoes, err = p.rivals(ctx)
	return err
}

// isOriginal reports whether a claim, which may be nil, is the one that a PV had before the restore, and is not being deleted.
func isOriginal(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	return claim != nil && claim.UID == deletedClaim(pv) && claim.DeletionTimestamp == nil
}

// checkName refuses another name for a PV that is not free to take one.
func (p *Plan) checkName() error {
	switch ref := p.pv.Spec.ClaimRef; {
	case p.keepsName():
	case p.at == stageUnfinished:
		return reservedElsewhere(p.pv)
	case p.at == stageEndangered:
		return fmt.Errorf("pv/%s still has claim %s/%s, so it cannot get another; to save it, run `kubectl outrigger restore pv/%[1]s`",
			p.Volume, ref.Namespace, ref.Name)
	}
	return nil
}

func reservedElsewhere(pv *corev1.PersistentVolume) error {
	return fmt.Errorf("pv/%s is already being restored as claim %s/%s; finish that with `kubectl outrigger restore pv/%[1]s`, "+
		"or undo it with `kubectl outrigger restore pv/%[1]s --cancel`", pv.Name, pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name)
}

// planNamespace leaves a user who may not read namespaces to the API server's own words.
func (p *Plan) planNamespace(ctx context.Context) error {
	namespace, err := p.cluster.Client.CoreV1().Namespaces().Get(ctx, p.Namespace, metav1.GetOptions{})
	p.createsNamespace = apierrors.IsNotFound(err) || err == nil && namespace.DeletionTimestamp != nil
	switch {
	case !p.createsNamespace:
	case p.Namespace != p.pv.Spec.ClaimRef.Namespace:
		return fmt.Errorf("namespace %s is gone or going; name another, or create it with `kubectl create namespace %[1]s`", p.Namespace)
	default:
		p.Notes = append(p.Notes, fmt.Sprintf("Namespace %s is made again, without its labels, quotas and other objects.", p.Namespace))
	}
	return nil
}

func noSuchVolume(name string) error {
	return fmt.Errorf("pv/%s does not exist. %s", name, trash.WithoutPV)
}

func (p *Plan) refresh(ctx context.Context) error {
	pv, err := p.cluster.Client.CoreV1().PersistentVolumes().Get(ctx, p.Volume, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return noSuchVolume(p.Volume)
	}
	if err == nil {
		p.pv = pv
	}
	return err
}

// look returns the PV's stage, and the claim that has the name in its claimRef, if any.
// It puts on p.pv a copy of a claim that is about to go, since only a PV with a delete-after period has one.
func (p *Plan) look(ctx context.Context) (stage, *corev1.PersistentVolumeClaim, error) {
	if p.pv.Spec.ClaimRef == nil {
		return stageOther, nil, nil
	}
	if cluster.IsTrashed(p.pv) {
		return stageTrashed, nil, nil
	}
	holder, err := p.cluster.claim(ctx, p.pv.Spec.ClaimRef.Namespace, p.pv.Spec.ClaimRef.Name)
	if err != nil {
		return stageOther, nil, err
	}
	class, err := p.cluster.class(ctx, p.pv)
	at := stageOf(p.pv, holder, class)
	if at == stageEndangered {
		metav1.SetMetaDataAnnotation(&p.pv.ObjectMeta, wellknown.AnnClaim, translate.EncodeClaim(holder))
	}
	return at, holder, err
}

func (p *Plan) setPolicy(retained string) {
	p.Policy, p.Retained = corev1.PersistentVolumeReclaimDelete, retained
	if retained != "" {
		p.Policy = corev1.PersistentVolumeReclaimRetain
	}
}

// planPolicy decides whether the PV gets the policy Delete back, and whether its path has to be written on it.
func (p *Plan) planPolicy(ctx context.Context) error {
	if p.at == stageUnfinished {
		p.setPolicy(p.pv.Annotations[wellknown.AnnRetained])
		return nil
	}
	p.setPolicy(reasonToRetain(p.pv))
	p.path = nil
	keepsData, err := p.cluster.holdsKeptData(ctx, p.pv)
	if keepsData {
		p.setPolicy(wellknown.RetainedMaybeShared)
	}
	if err != nil || p.keepsName() {
		return err
	}

	// A restore under another name overwrites the claimRef, by which the sidecar would work out the path or find a namesake.
	class, err := p.cluster.class(ctx, p.pv)
	if err != nil {
		return err
	}
	if places.MayShare(p.pv, class) {
		p.setPolicy(wellknown.RetainedMaybeShared)
	}
	if path := translate.PathOf(p.pv, class, places.Settings()); mark.LacksPath(p.pv, path) {
		var parameters map[string]string
		if class != nil {
			parameters = class.Parameters
		}
		p.path = mark.OfPath(path, parameters)
	}
	return nil
}

// reasonToRetain is pure. It is "" for a PV that has the policy Retain only while it waits for its deletion.
func reasonToRetain(pv *corev1.PersistentVolume) string {
	if pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		return ""
	}
	reason := pv.Annotations[wellknown.AnnRetained]
	if reason == wellknown.RetainedSuperseded {
		reason = ""
	}
	if mark.IsLeaving(pv) {
		return reason
	}
	return cmp.Or(reason, wellknown.RetainedByAdministrator)
}

// holdsKeptData reports whether a PV waits for one that was removed without its volume. Only that mark protects the other's data.
func (c *Cluster) holdsKeptData(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	for _, name := range mark.Of(pv).SupersededBy {
		if name == sharing.Others {
			return true, nil
		}
		_, err := c.Client.CoreV1().PersistentVolumes().Get(ctx, name, metav1.GetOptions{})
		if apierrors.IsNotFound(err) || apierrors.IsForbidden(err) {
			return true, nil
		}
		if err != nil {
			return false, fmt.Errorf("reading pv/%s, which has the storage of pv/%s: %w", name, pv.Name, err)
		}
	}
	return false, nil
}

// annotations is the change that reserves the PV.
func (p *Plan) annotations() mark.Change {
	change := places.Unmark(p.pv)
	for key, value := range p.path {
		change[key] = &value
	}
	change[wellknown.AnnRestoring] = new(string(deletedClaim(p.pv)))
	change[wellknown.AnnRetained], change[wellknown.AnnReplacedBy] = nil, nil
	if p.Retained != "" {
		change[wellknown.AnnRetained] = &p.Retained
	}
	if p.MayBeGone {
		change[wellknown.AnnMaybeDeleted] = new("true")
	}
	if claimCopy := p.pv.Annotations[wellknown.AnnClaim]; p.at == stageEndangered && claimCopy != "" {
		change[wellknown.AnnClaim] = &claimCopy
	}
	return change
}
