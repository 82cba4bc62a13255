package journal

import (
	"fmt"
	"maps"
	"slices"
)

// apply returns the journal with a batch applied, and its encoding. The encoding
// is nil if there is nothing to write.
func (j *Journal) apply(b batch) (next document, data []byte, err error) {
	next = j.doc.clone()
	changed := j.object.ResourceVersion == ""
	if !j.started {
		j.takeOver(&next)
		changed = true
	}
	next.Writer = j.cfg.Writer
	if j.cfg.Term == nil {
		next.Lease, next.Transitions = "", 0
	}

	open := len(next.records)
	maps.DeleteFunc(next.records, func(_ string, record Record) bool {
		_, closed := b.closes[record.ID]
		return closed
	})
	changed = changed || len(next.records) != open
	for _, r := range b.flushes {
		for name, record := range next.records {
			if slices.Contains(r.answered, record.ID) {
				record.Answered, changed = true, true
				next.records[name] = record
			}
		}
	}

	var adding []*request
	for _, r := range b.opens {
		r.err = nil
		if held, found := next.records[r.record.Name]; found && held.ID != r.replaces {
			r.record = held
		} else {
			adding = append(adding, r)
		}
	}
	if !changed && len(adding) == 0 {
		return next, nil, nil
	}
	return j.admit(next, adding)
}

// takeOver starts this writer's epoch and notes on each record who else may have worked meanwhile.
func (j *Journal) takeOver(d *document) {
	gap := GapUnknown
	if term := j.cfg.Term; term != nil {
		switch {
		case d.Lease == term.Lease && d.Transitions >= term.Since:
			gap = GapNone
		case d.Lease != "":
			gap = GapForeign
		}
		d.Epoch, d.Lease, d.Transitions = d.Epoch+1, term.Lease, term.Transitions
	}
	if j.answered == nil {
		j.answered = map[string]bool{}
	}
	for name, record := range d.records {
		if record.Gap == GapNone || gap == GapForeign {
			record.Gap = gap
		}
		// This writer is about to call again, so the mark must not outlive a crash.
		j.answered[record.ID], record.Answered = record.Answered, false
		d.records[name] = record
	}
}

// admit adds as many records as fit. The second half of the journal is closed to
// a class that already holds a quarter of it, so that no one class can fill it.
func (j *Journal) admit(d document, adding []*request) (document, []byte, error) {
	all := d.clone()
	for _, r := range adding {
		if held, twice := all.records[r.record.Name]; twice && held.ID != r.replaces {
			r.record = held
		}
		all.records[r.record.Name] = r.record
	}
	data, fullness, err := encode(all)
	if err != nil || fullness <= 0.5 || len(adding) == 0 {
		return all, data, err
	}

	// Compressing once per record would take seconds, so each is charged its plain size.
	if _, fullness, err = encode(d); err != nil {
		return d, nil, err
	}
	usage := weigh(d)
	for _, r := range adding {
		cost := usage.cost(r.record)
		after := fullness + float64(cost)/MaxSize
		switch {
		case after > 1:
			r.err = fmt.Errorf("%w: %d volumes are being created", ErrFull, len(d.records))
		case after > 0.5 && usage.byClass[r.record.Class]+cost > (usage.total+cost)/4:
			r.err = fmt.Errorf("%w for class %q, which has used up its share", ErrFull, r.record.Class)
		default:
			fullness = after
			usage.add(r.record)
			d.records[r.record.Name] = r.record
		}
	}
	data, _, err = encode(d)
	return d, data, err
}

// usage is the plain size of a journal's records, with each shared part counted once.
type usage struct {
	byClass map[string]int
	parts   map[string]bool
	total   int
}

func weigh(d document) *usage {
	u := &usage{byClass: map[string]int{}, parts: map[string]bool{}}
	for _, record := range d.sorted() {
		u.add(record)
	}
	return u
}

func (u *usage) cost(record Record) int {
	const framing = 300
	cost := framing + len(record.Name) + len(record.Class) + len(record.Claim.Namespace) + len(record.Claim.Name) + len(record.Payload)
	for _, part := range record.Parts {
		if !u.parts[string(part)] {
			cost += len(part)
		}
	}
	return cost
}

func (u *usage) add(record Record) {
	cost := u.cost(record)
	u.byClass[record.Class] += cost
	u.total += cost
	for _, part := range record.Parts {
		u.parts[string(part)] = true
	}
}
