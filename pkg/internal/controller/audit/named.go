package audit

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// maxRecordAge is how long an open record can keep a finding out of the report.
const maxRecordAge = time.Hour

// named is the volumes that the cluster names, as they were before a list began.
type named struct {
	keys    keys
	volumes map[key][]*namedVolume
	// creatingSince is when the oldest open record of the provisioner was opened, or zero.
	creatingSince time.Time
}

// namedVolume is all that has one handle, to the letter.
type namedVolume struct {
	handle string
	pvs    []namingPV
	// nodeIDs has one entry for each attachment and each open record of the attacher. It is "" before the publish.
	nodeIDs []string
	// expected is nil without a PV.
	expected *expected
}

type namingPV struct {
	name, handle        string
	claim               types.NamespacedName
	capacity            int64
	isLeaving, isInTree bool
}

func byName(a, b namingPV) int { return strings.Compare(a.name, b.name) }

func (pv namingPV) finding(kind findings.Kind) findings.Finding {
	claim := cache.Key(pv.claim.Namespace, pv.claim.Name)
	return findings.Finding{Kind: kind, Handle: pv.handle, Bytes: pv.capacity, Object: pv.name, Claim: claim}
}

func (v *namedVolume) isLeaving() bool {
	return !slices.ContainsFunc(v.pvs, func(pv namingPV) bool { return !pv.isLeaving })
}

func (n *named) volume(handle string) *namedVolume {
	id := n.keys.ofVolume(handle)
	if i := slices.IndexFunc(n.volumes[id], func(v *namedVolume) bool { return v.handle == handle }); i >= 0 {
		return n.volumes[id][i]
	}
	v := &namedVolume{handle: handle}
	n.volumes[id] = append(n.volumes[id], v)
	return v
}

// matching returns those that the table of drivers takes for a listed volume.
func (n *named) matching(listed string) (found []*namedVolume) {
	for _, v := range n.volumes[n.keys.ofVolume(listed)] {
		if place.SameVolume(n.keys.driver, v.handle, listed) {
			found = append(found, v)
		}
	}
	return found
}

func cannotRead(what string, err error) error { return fmt.Errorf("cannot read %s: %w", what, err) }

// readNamed reads the provisioner's journal before the PVs, since a record closes only once its PV exists.
// The attacher's comes last, since its record outlives an attachment that vanishes.
func (a *auditor) readNamed(ctx context.Context) (*named, error) {
	creating, err := a.creating.Records(ctx)
	if err != nil {
		return nil, cannotRead("the journal of the provisioner", err)
	}
	n, err := a.readPVs(ctx)
	if err != nil {
		return nil, err
	}
	for _, record := range creating {
		if time.Since(record.Opened) < maxRecordAge && (n.creatingSince.IsZero() || record.Opened.Before(n.creatingSince)) {
			n.creatingSince = record.Opened
		}
	}
	if err := a.cluster.Attachments.WaitCurrent(ctx, time.Now()); err != nil {
		return nil, cannotRead("the attachments", err)
	}
	for va := range a.cluster.Attachments.All() {
		v := n.volume(a.cluster.AttachmentHandle(va))
		v.nodeIDs = append(v.nodeIDs, va.Annotations[wellknown.AnnNodeID])
	}
	publishing, err := a.publishing.Records(ctx)
	if err != nil {
		return nil, cannotRead("the journal of the attacher", err)
	}
	for _, record := range publishing {
		var payload struct{ Handle, NodeID string }
		if json.Unmarshal(record.Payload, &payload) != nil {
			continue
		}
		if v := n.volume(payload.Handle); !slices.Contains(v.nodeIDs, payload.NodeID) {
			v.nodeIDs = append(v.nodeIDs, payload.NodeID)
		}
	}
	return n, nil
}

func (a *auditor) readPVs(ctx context.Context) (*named, error) {
	if err := a.cluster.Volumes.WaitCurrent(ctx, time.Now()); err != nil {
		return nil, cannotRead("the PVs", err)
	}
	n := &named{keys: a.keys, volumes: map[key][]*namedVolume{}}
	for pv := range a.cluster.Volumes.All() {
		if naming := a.naming(pv); naming.handle != "" {
			v := n.volume(naming.handle)
			v.pvs = append(v.pvs, naming)
			// The order must be the same in each pass.
			slices.SortFunc(v.pvs, byName)
		}
	}
	return n, nil
}

func (a *auditor) naming(pv *corev1.PersistentVolume) namingPV {
	naming := namingPV{
		name: pv.Name, handle: a.cluster.Scope.Handle(pv), capacity: pv.Spec.Capacity.Storage().Value(),
		isLeaving: isBeingDeleted(pv), isInTree: pv.Spec.CSI == nil,
	}
	if ref := pv.Spec.ClaimRef; ref != nil {
		naming.claim = types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name}
	}
	return naming
}

func hasLostClaim(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
}

func isBeingDeleted(pv *corev1.PersistentVolume) bool {
	return hasLostClaim(pv) && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// stateOf returns a volume's state of attachment as the cache has it now. An attach that has not succeeded leaves it detached.
func (a *auditor) stateOf(v *namedVolume) findings.State {
	attachments := a.cluster.AttachmentsOf(v.handle)
	isDetaching := len(attachments) == 0 && len(v.nodeIDs) > 0
	for _, va := range attachments {
		if va.Status.Attached && va.DeletionTimestamp == nil {
			return findings.Attached
		}
		isDetaching = isDetaching || va.Status.Attached
	}
	if isDetaching {
		return 0
	}
	return findings.Detached
}
