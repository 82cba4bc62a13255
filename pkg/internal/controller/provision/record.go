package provision

import (
	"encoding/json"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// payload is a journal record's content. Its JSON is a stored format. The order's
// parameters and segments are stored as the record's first and second part.
type payload struct {
	translate.Order
	// Earlier is the order that this one replaced, which may have left a volume under the same name.
	Earlier *translate.Order `json:"earlier,omitempty"`
}

func encodeRecord(claim journal.Claim, p payload) (journal.Record, error) {
	parameters, err1 := json.Marshal(p.Parameters)
	segments, err2 := json.Marshal(p.Segments)
	p.Parameters, p.Segments = nil, nil
	rest, err3 := json.Marshal(p)
	return journal.Record{Name: p.Name, Class: p.Class, Claim: claim, Payload: rest, Parts: []json.RawMessage{parameters, segments}}, errors.Join(err1, err2, err3)
}

func decodeRecord(record journal.Record) (payload, error) {
	var p payload
	if len(record.Parts) != 2 {
		return p, errors.New("it does not have two parts")
	}
	err := errors.Join(json.Unmarshal(record.Payload, &p), json.Unmarshal(record.Parts[0], &p.Parameters), json.Unmarshal(record.Parts[1], &p.Segments))
	if err == nil && (p.Name != record.Name || record.Claim.UID == "" || p.Policy == "") {
		err = errors.New("it is incomplete")
	}
	if err == nil {
		_, err = p.CSI(nil)
	}
	return p, err
}

func validateRecord(record journal.Record) error {
	_, err := decodeRecord(record)
	return err
}

// record is an open journal record and what this process knows of it.
type record struct {
	journal.Record
	order payload
	// adopted means that another process opened the record.
	adopted bool
	closed  atomic.Bool

	// The rest is guarded by the volume's lock.

	// doubt means that some call was never answered.
	doubt bool
	// called means that the driver may have seen the request.
	called bool
	// volume is the driver's answer, once there is one.
	volume *csi.Volume
	// doomed means that DeleteVolume may have been called, so the volume must never be bound.
	doomed bool
	// unwanted is since when nobody wants the volume, and replays how often it has been asked for since.
	unwanted time.Time
	replays  int
}

func (r *record) claimRef() corev1.ObjectReference {
	return report.Claim(r.Claim.Namespace, r.Claim.Name, r.Claim.UID)
}

// spareName is the PV's name if the record's own is taken by another volume's.
func (r *record) spareName() string {
	return r.Name[:min(len(r.Name), 230)] + "-surplus-" + string(r.Claim.UID)[:min(len(r.Claim.UID), 8)]
}

// records indexes the open records. The zero value is empty.
type records struct {
	mu      sync.Mutex
	byName  map[string]*record
	byClaim map[types.UID]*record
}

// put adds r in place of any other record of its name, and returns the one that is now there.
func (rs *records) put(r *record) *record {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byName == nil {
		rs.byName, rs.byClaim = map[string]*record{}, map[types.UID]*record{}
	}
	if old := rs.byName[r.Name]; old != nil {
		if old.ID == r.ID {
			return old
		}
		old.closed.Store(true)
		delete(rs.byClaim, old.Claim.UID)
	}
	rs.byName[r.Name], rs.byClaim[r.Claim.UID] = r, r
	return r
}

func (rs *records) remove(r *record) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.byName[r.Name] == r {
		delete(rs.byName, r.Name)
	}
	if rs.byClaim[r.Claim.UID] == r {
		delete(rs.byClaim, r.Claim.UID)
	}
}

func (rs *records) named(name string) *record {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.byName[name]
}

func (rs *records) ofClaim(uid types.UID) *record {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	return rs.byClaim[uid]
}

// fromSource returns an open record whose data source matches, or nil.
func (rs *records) fromSource(matches func(translate.Source) bool) *record {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, r := range rs.byName {
		if r.order.Source != nil && matches(*r.order.Source) {
			return r
		}
	}
	return nil
}

// answered lists the records with no call in doubt. No worker may be running.
func (rs *records) answered() []string {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	var ids []string
	for _, r := range rs.byName {
		if !r.doubt {
			ids = append(ids, r.ID)
		}
	}
	return ids
}

// adopt takes on a record that another process opened.
func (c *controller) adopt(found journal.Record) {
	order, _ := decodeRecord(found) // the journal has validated it
	r := c.records.put(&record{Record: found, order: order, adopted: true, called: true, doubt: !found.Answered})
	for _, name := range []string{r.Name, r.spareName()} {
		if pv := c.Cluster.Volumes.Get(name); pv != nil {
			c.closeFinished(pv)
		}
	}
	if !found.Answered {
		// The call that the other process made can be no later than now.
		c.lateCreate.Extend(r.Name, time.Now().Add(c.LateCallWait))
	}
	c.settling.Add(r.Name)
}

// closeFinished closes the record that a PV fulfils. The cache holds only this driver's PVs.
func (c *controller) closeFinished(pv *corev1.PersistentVolume) {
	if pv.Spec.ClaimRef == nil {
		return
	}
	r := c.records.ofClaim(pv.Spec.ClaimRef.UID)
	if r != nil && (pv.Name == r.Name || pv.Name == r.spareName()) {
		c.markProvisioned(r.Claim)
		c.close(r)
	}
}

// close ends a record, and wakes what was waiting for that.
func (c *controller) close(r *record) {
	c.journal.Close(r.Record)
	if r.closed.Swap(true) {
		return
	}
	c.records.remove(r)
	if c.reporter.Reported(recordKey(r.Name)) {
		c.settling.Wake(r.Name)
	}
	if source := r.order.Source; source != nil {
		c.sources.Add(translate.Source{Kind: source.Kind, Namespace: source.Namespace, Name: source.Name})
		c.volumes.Signal(topicHandle(source.Handle))
	}
}
