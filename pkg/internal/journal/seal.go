package journal

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"slices"

	"k8s.io/klog/v2"
)

// Every controller that elects a leader may write Leases, and a record makes Outrigger send any request with any
// Secret. So what it keeps in a Lease is sealed, and of the rest it believes only what the cluster bears out.

// seal covers the journal's name too, so that one journal's records cannot pass for another's.
func (c Config) seal(data []byte) []byte {
	mac := hmac.New(sha256.New, c.SealKey)
	for _, name := range []string{c.Kind.Label, c.Driver, c.Node} {
		mac.Write(append([]byte(name), 0))
	}
	mac.Write(data)
	return mac.Sum(nil)
}

func (c Config) isSealed(o *object) bool {
	return o.form != Lease || hmac.Equal(o.seal, c.seal(o.data))
}

// screen keeps, of a document that anyone may have written, the records that this writer holds or its owner vouches for.
func (j *Journal) screen(ctx context.Context, d *document) {
	d.taken = nil
	for name, record := range d.records {
		held := j.doc.records[name]
		switch {
		case held.ID == record.ID:
			d.records[name] = held
		case j.validate(record) == nil && j.cfg.Vouch != nil && j.cfg.Vouch(ctx, record):
			record.Continuity, record.Answered = Broken, false
			d.records[name] = record
		default:
			delete(d.records, name)
			j.discard(ctx, record, "Another account wrote its request into the journal's Lease, and no claim or class confirms that request.")
		}
	}
}

func (j *Journal) validate(record Record) error {
	if j.cfg.Validate == nil {
		return nil
	}
	return j.cfg.Validate(record)
}

// discard tells of a record that is dropped while open. It may be met again at each read until the next write.
func (j *Journal) discard(ctx context.Context, record Record, why string) {
	if record.Closed || j.discarded[record.ID] {
		return
	}
	j.discarded[record.ID] = true
	klog.FromContext(ctx).V(2).Info("Dropping a record", "record", record.Name, "reason", why)
	if j.cfg.OnDiscard != nil {
		j.cfg.OnDiscard(record, why)
	}
}

// A journal can be deleted or replaced while no leader runs. So each renewal of the role's Lease,
// which is written anyway, carries a spare copy of the open records: their seal, then the compressed document.

// maxSpare bounds that copy, since every standby watches the Lease.
const maxSpare = 32 << 10

// spareOf returns the copy, with the oldest records if not all fit. They are the least likely to end well by themselves.
func (c Config) spareOf(d document) []byte {
	records := d.sorted()
	slices.SortStableFunc(records, func(a, b Record) int { return a.Opened.Compare(b.Opened) })
	for ; len(records) > 0; records = records[:len(records)/2] {
		spare := document{}.clone()
		for _, record := range records {
			spare.records[record.Name] = record
		}
		if data, _, err := encode(spare, Lease); err == nil && len(data) <= maxSpare {
			return append(c.seal(data), data...)
		}
	}
	return nil
}

// useSpare adds the records that the last leader had, and that d lacks.
func (j *Journal) useSpare(ctx context.Context, d *document) {
	stored := j.cfg.Election.Spare
	if len(stored) <= sha256.Size {
		return
	}
	o := &object{form: Lease, format: format2, seal: stored[:sha256.Size], data: stored[sha256.Size:]}
	spare, err := decode(o)
	if err != nil {
		klog.FromContext(ctx).Error(err, "The journal was deleted or replaced, and its spare copy is of no use")
		return
	}
	klog.FromContext(ctx).Error(nil, "The journal is not the last leader's; adding the records of its spare copy", "journal", j.name())
	if !j.cfg.isSealed(o) {
		j.screen(ctx, &spare)
	}
	fits := j.usageOf(*d).fullness+float64(len(o.data))/float64(j.cfg.form().maxSize()) <= 1
	for _, record := range spare.sorted() {
		switch {
		case d.records[record.Name].ID == record.ID:
		case fits && j.validate(record) == nil:
			j.merge(ctx, d, record)
		default:
			j.discard(ctx, record, "The journal was deleted or replaced, and the copy of its record cannot be used.")
		}
	}
}
