package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"

	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// The counts of what the sidecar did not delete.
const (
	countRetained = "volumes retained"
	countGivenUp  = "volumes given up"
)

// collectWarnings notes each Warning of a reason as it comes, since a later event may take its place.
// The key is the name in its message that starts with the prefix.
func (w *world) collectWarnings(reason, prefix string, messages *sync.Map) {
	name := regexp.MustCompile(prefix + `-[0-9a-f-]{36}`)
	note := func(o any) {
		if e := o.(*corev1.Event); strings.HasPrefix(e.Source.Component, w.s.DriverName+"_") {
			messages.Store(name.FindString(e.Message), e.Message)
		}
	}
	selector := fields.SelectorFromSet(fields.Set{"type": corev1.EventTypeWarning, "reason": reason})
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(w.s.Client.CoreV1().RESTClient(), "events", "", selector),
		ObjectType:    &corev1.Event{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: note, UpdateFunc: func(_, o any) { note(o) }},
	})
	go informer.RunWithContext(w.s.Ctx)
	w.s.Until("the watch on events", informer.HasSynced)
}

// settle ends every fault, waits until the sidecar has nothing left to do, and takes stock.
func (w *world) settle() {
	s := w.s
	s.Driver.Heal()
	for _, r := range w.replicas {
		r.proxy.Heal()
	}
	w.revive()
	var left []string
	s.Timeout = 2 * w.patience
	start, changed := time.Now(), time.Now()
	s.Until("the run to settle", func() bool {
		unfinished := w.unfinished()
		if now := slices.Concat(unfinished, w.leaks(), w.leakedSnapshots()); !slices.Equal(now, left) {
			left, changed = now, time.Now()
		}
		// Even an empty backend has to stay so for as long as a late call or a takeover may take.
		return time.Since(start) > w.patience || len(unfinished) == 0 && time.Since(changed) > 2*w.lease
	})

	for _, what := range left {
		kind, text, _ := strings.Cut(what, ": ")
		w.report.problem(kind, "%s", text)
	}
	for handle, text := range w.kept.Range {
		w.expectData(handle.(string), text.(string), "retained for good")
	}
	for _, violation := range slices.Compact(slices.Sorted(slices.Values(w.violations()))) {
		w.report.problem(unsafe, "%s", violation)
	}
	w.judgeCopies()
	w.judgeRetained()
	w.countGivenUp()
	w.revive()
	for _, r := range w.replicas {
		for line := range strings.Lines(r.Log()) {
			if strings.Contains(line, "panic") {
				w.report.problem(exited, "%.300s", line)
			}
		}
	}
	w.report.add("driver calls", s.Driver.Count(testdriver.Changing()...))
}

// unfinished lists the objects and records that should be gone, as "kind: text".
func (w *world) unfinished() (left []string) {
	left = slices.Concat(w.leftSnapshots(), w.leftContents())
	objects := w.s.LeftObjects()
	pvs := w.s.PVs()
	left = append(left, w.forgotten(pvs)...)
	for _, pv := range pvs {
		if isRetained(&pv) {
			objects = slices.DeleteFunc(objects, func(what string) bool { return strings.HasPrefix(what, "PV "+pv.Name+":") })
		}
	}
	for _, what := range objects {
		left = append(left, stuck+": "+what)
	}
	for _, r := range w.replicas {
		if open, _ := r.Metric("outrigger_journal_open_records"); open > 0 {
			left = append(left, fmt.Sprintf("%s: %v open journal records", stuck, open))
		}
	}
	return left
}

// leaks lists what is in the backend without anyone having been told, as "kind: text".
func (w *world) leaks() (left []string) {
	for _, v := range w.unnamed() {
		if !w.wasGivenUp(v) && !w.isExcused(v) {
			left = append(left, fmt.Sprintf("%s: %s (%s) of claim %s", leaked, v.ID, v.Name, w.claimOfVolume(v.Name, v.Parameters)))
		}
	}
	for _, v := range w.s.Driver.Volumes() {
		if len(v.Published) > 0 {
			left = append(left, fmt.Sprintf("%s: the publication of %s to %s", leaked, v.ID, v.Nodes()))
		}
	}
	return left
}

// unnamed returns the backend's volumes that have no PV, apart from those that their users kept.
func (w *world) unnamed() []testdriver.Volume {
	named := map[string]bool{}
	for _, pv := range w.s.PVs() {
		named[pv.Spec.CSI.VolumeHandle] = true
	}
	return slices.DeleteFunc(w.s.Driver.Volumes(), func(v testdriver.Volume) bool { return named[v.ID] || has(&w.kept, v.ID) })
}

func (w *world) wasGivenUp(v testdriver.Volume) bool { return has(&w.givenUp, v.Names...) }
func (w *world) isExcused(v testdriver.Volume) bool  { return has(&w.excused, v.Names...) }

func (w *world) countGivenUp() {
	for count, messages := range map[string]*sync.Map{countGivenUp: &w.givenUp, countSnapshotsGivenUp: &w.snapshotsGivenUp} {
		w.report.add(count, 0)
		for _, message := range messages.Range {
			w.report.add(count, 1)
			if w.plain {
				w.report.problem(hoarded, "%s", message)
			}
		}
	}
	for _, v := range w.unnamed() {
		if w.wasGivenUp(v) {
			w.report.add(countGivenUp+": still in the backend", 1)
		} else if w.isExcused(v) {
			w.report.add("volumes whose record went with a journal and its holder", 1)
		}
	}
}

// expectData notices any loss up to now, since nobody writes a text twice.
func (w *world) expectData(handle, text, why string) {
	if _, exists := w.s.Driver.Volume(handle); exists && w.s.Driver.Holds(handle, text) {
		return
	}
	cause := "it was deleted"
	for _, destruction := range w.s.Driver.Destroyed() {
		if destruction.Data == (testdriver.Data{Text: text, Handle: handle}) {
			cause = destruction.String()
		}
	}
	w.lose(handle, text, fmt.Sprintf("its data went while %s: %s", why, cause))
}

// lose reports a loss once, however often it is noticed.
func (w *world) lose(handle, text, how string) {
	if _, known := w.losses.LoadOrStore(testdriver.Data{Text: text, Handle: handle}, true); !known {
		w.report.problem(lost, "volume %s of claim %s: %s", handle, text, how)
	}
}
