package journal

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
)

// A change of RBAC can change a journal's form. This file moves the records that are left in the other, in three writes:
//
//  1. This journal gets the records, and lists their IDs as taken.
//  2. The other loses them.
//  3. This journal drops the list.
//
// So a record is always stored, and none comes back once it is closed, even if the other form cannot be written.

// move is what a writer knows of the other form.
type move struct {
	// source is the object that the second write is due on, and rest what is to stay in it.
	source *object
	rest   document
	// pending says that the other form has to be read again soon.
	pending bool
	// looked is when it was last read, and version and mark what it was then.
	looked  time.Time
	version string
	mark    Mark
	// lastError keeps the log from repeating itself.
	lastError string
}

// isLookDue reports whether it is time to read the other form, though nothing else asks for a read.
func (j *Journal) isLookDue() bool {
	since := time.Since(j.move.looked)
	switch {
	case j.move.pending:
		return since >= pollShared
	case j.cfg.Election != nil || j.cfg.Other == nil || j.cfg.OtherDenied:
		return false
	default:
		return since >= pollAlone || since >= pollShared && time.Since(j.other) < sharedMemory
	}
}

// mustLook reports whether a read of the journal with that UID has to include the other form.
func (j *Journal) mustLook(uid types.UID) bool {
	switch {
	case j.cfg.Other == nil:
		return false
	case j.move.pending:
		return true
	case j.cfg.OtherDenied:
		// The last leader used another journal, so rights may have been granted since this process asked.
		return !j.started && j.seen.UID != "" && j.seen.UID != uid
	case !j.started:
		return true
	default:
		return j.isLookDue() || j.cfg.Election == nil && time.Since(j.other) < sharedMemory
	}
}

// takeFromOther adds the other form's records to d.
func (j *Journal) takeFromOther(ctx context.Context, d *document) error {
	source, err := j.cfg.Other.get(ctx)
	if err != nil && !apierrors.IsForbidden(err) {
		return fmt.Errorf("looking for records in %s: %w", j.cfg.Other, err)
	}
	j.move.source, j.move.pending, j.move.looked = nil, false, time.Now()
	var left document
	if source != nil {
		left, err = j.vet(source)
	}
	if err != nil {
		j.logMove(ctx, err, "Cannot read the journal's other form; any records in it stay there")
		return nil
	}
	if source == nil || left.Moved && len(left.records) == 0 {
		j.setTaken(d, nil)
		return nil
	}
	if source.ResourceVersion != j.move.version {
		j.other = time.Now() // its writer may still run
	}
	j.move.version, j.move.mark = source.ResourceVersion, Mark{source.UID, left.Commits}

	found := len(left.records)
	if !j.cfg.isSealed(source) {
		j.screen(ctx, &left)
		j.move.mark = Mark{}
	}
	j.dropClosedIn(left, d)
	j.take(ctx, d, &left)
	if len(left.records) < found || !left.Moved {
		j.move.source, j.move.rest = source, left
	}
	j.move.pending = true
	return nil
}

// dropClosedIn removes from d what the other form took over and has closed since. A record that this writer is at work on stays.
func (j *Journal) dropClosedIn(other document, d *document) {
	for name, record := range d.records {
		if other.taken[record.ID] && other.records[name].ID != record.ID && !j.known[record.ID] {
			delete(d.records, name)
			j.unsaved = true
		}
	}
}

// take moves as many records from left to d as have room.
func (j *Journal) take(ctx context.Context, d, left *document) {
	taken := map[string]bool{}
	used := j.usageOf(*d)
	for _, record := range left.sorted() {
		if !d.taken[record.ID] {
			if !used.fits(record) {
				continue
			}
			used.add(record)
			j.merge(ctx, d, record)
		}
		taken[record.ID] = true
		delete(left.records, record.Name)
	}
	j.setTaken(d, taken)
}

func (j *Journal) setTaken(d *document, taken map[string]bool) {
	if !maps.Equal(d.taken, taken) {
		d.taken, j.unsaved = taken, true
	}
}

// merge adds a record from elsewhere, as possibly used. A name has one record, so the later of two stays.
func (j *Journal) merge(ctx context.Context, d *document, record Record) {
	held, twice := d.records[record.Name]
	if twice && held.ID == record.ID {
		return
	}
	record.Answered = false
	kept, dropped := record, held
	if twice && (j.known[held.ID] || !record.Opened.After(held.Opened)) {
		kept, dropped = held, record
	}
	kept.Continuity = Broken
	d.records[kept.Name], j.unsaved = kept, true
	if twice && !haveSameContent(kept, dropped) {
		j.discard(ctx, dropped, "Its name was used for another request while the journal moved between a Lease and a ConfigMap.")
	}
}

func haveSameContent(a, b Record) bool {
	isSame := func(a, b json.RawMessage) bool { return bytes.Equal(a, b) }
	return isSame(a.Payload, b.Payload) && slices.EqualFunc(a.Parts, b.Parts, isSame)
}

// releaseOther makes the second write, once the first is durable. Its failure holds up no commit.
func (j *Journal) releaseOther(ctx context.Context) {
	source, rest := j.move.source, j.move.rest
	if source == nil {
		return
	}
	j.move.source = nil
	rest.Moved, rest.UID, rest.Writer, rest.taken = true, source.UID, j.cfg.Writer, nil
	rest.Commits++
	if j.cfg.Election != nil {
		rest.Epoch++ // locks out its last leader
	}
	data, _, err := encode(rest, source.form)
	if err == nil {
		_, err = j.cfg.Other.put(ctx, j.cfg.rewritten(source, data))
	}
	j.move.pending = len(rest.records) > 0 || err != nil && !apierrors.IsForbidden(err)
	if err != nil {
		j.logMove(ctx, err, "Took over the records of the journal's other form, and cannot remove them there")
		return
	}
	klog.FromContext(ctx).Info("Took over the journal's other form", "from", j.cfg.Other.String(), "records", len(j.doc.taken))
	j.mu.Lock()
	defer j.mu.Unlock()
	j.setTaken(&j.doc, nil)
}

func (j *Journal) logMove(ctx context.Context, err error, message string) {
	if err.Error() != j.move.lastError && !apierrors.IsConflict(err) && !errors.Is(err, context.Canceled) {
		klog.FromContext(ctx).Info(message, "journal", j.cfg.Other.String(), "reason", err.Error())
	}
	j.move.lastError = err.Error()
}
