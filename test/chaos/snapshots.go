package main

import (
	"context"
	"fmt"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	countSnapshots        = "snapshots"
	countRestores         = "restores"
	countSnapshotsGivenUp = "snapshots given up"
)

// snapshotLife is one VolumeSnapshot's way from creation to deletion.
type snapshotLife struct {
	*life
	snapshot *snapshotv1.VolumeSnapshot
	// id is the backend's, once the snapshot is ready.
	id string
}

// snapshot may take one of the claim. What it returns is to be called once the claim is gone.
func (l *life) snapshot() (finish func() error, err error) {
	if !l.chance(0.15) {
		return func() error { return nil }, nil
	}
	s := &snapshotLife{life: l}
	l.report.add(countSnapshots, 1)
	if l.chance(0.4) {
		l.report.add(countSnapshots+": deleted while being taken", 1)
		return s.awaitGone, s.abandon()
	}
	if err := s.take(); err != nil {
		return nil, err
	}
	if l.chance(0.5) {
		l.report.add(countSnapshots+": outlived their claim", 1)
		return s.useAndAwaitGone, nil
	}
	return s.awaitGone, s.use()
}

func (s *snapshotLife) create() (err error) {
	s.snapshot, err = s.snapshotClient.Create(s.ctx, s.s.NewSnapshot(s.claim.Name, s.claim, s.snapshotClass), metav1.CreateOptions{})
	if err == nil {
		_, err = s.snapshots.Await(s.ctx, s.claim.Name, nil)
	}
	return err
}

// abandon deletes the snapshot about when the driver is asked for it.
func (s *snapshotLife) abandon() error {
	asked, notify := context.WithTimeout(s.ctx, 5*s.lease)
	defer notify()
	s.onSnapshot.Store(s.handle(), notify)
	defer s.onSnapshot.Delete(s.handle())
	if err := s.create(); err != nil {
		return err
	}
	if s.chance(0.9) {
		<-asked.Done()
	}
	sleep(s.ctx, s.dice, 100*time.Millisecond)
	return s.delete()
}

func sourceOfSnapshot(c testdriver.Call) string {
	request, _ := c.Request.(*csi.CreateSnapshotRequest)
	return request.GetSourceVolumeId()
}

func (s *snapshotLife) take() error {
	if err := s.create(); err != nil {
		return err
	}
	if _, err := s.snapshots.Await(s.ctx, s.snapshot.Name, harness.IsReady); err != nil {
		return err
	}
	for _, made := range s.s.Driver.Snapshots() {
		if made.Name == "snapshot-"+string(s.snapshot.UID) {
			s.id = made.ID
		}
	}
	return nil
}

// use may restore the snapshot, and then deletes it.
func (s *snapshotLife) use() error {
	if s.chance(0.7) {
		if err := s.restore(); err != nil {
			return err
		}
	}
	if !s.s.Driver.Holds(s.id, s.data()) {
		s.report.problem(lost, "snapshot %s (%s) is ready, and does not have its claim's data", s.snapshot.Name, s.id)
	}
	return s.delete()
}

func (s *snapshotLife) useAndAwaitGone() error {
	if err := s.use(); err != nil {
		return err
	}
	return s.awaitGone()
}

// restore may abandon its claim, so that the snapshot goes while that volume is in doubt.
func (s *snapshotLife) restore() error {
	s.report.add(countRestores, 1)
	restored := &life{world: s.world, ctx: s.ctx, dice: s.dice, habit: s.habit}
	restored.claim = s.newCopy("restore-of-"+s.claim.Name, harness.RestoreOf(s.snapshot))
	if s.chance(0.5) {
		return restored.begin(abandoned)
	}
	if err := restored.begin(ordinary); err != nil {
		return err
	}
	if err := restored.awaitBound(); err != nil {
		return fmt.Errorf("restore: %w", err)
	}
	s.expectData(restored.handle(), s.data(), "restored")
	return restored.deleteClaim()
}

func (s *snapshotLife) delete() error {
	return s.snapshotClient.Delete(s.ctx, s.snapshot.Name, metav1.DeleteOptions{})
}

func (s *snapshotLife) awaitGone() error {
	err := s.snapshots.AwaitGone(s.ctx, s.snapshot.Name)
	if left, exists := s.snapshots.Get(s.snapshot.Name); err != nil && exists {
		return fmt.Errorf("%s: %w", describeSnapshot(left), err)
	}
	return err
}

func describeSnapshot(snapshot *snapshotv1.VolumeSnapshot) string {
	message := ""
	if status := snapshot.Status; status != nil && status.Error != nil {
		message = ptr.Deref(status.Error.Message, "")
	}
	return fmt.Sprintf("snapshot %s (%s): deleted at %v, finalizers %q, error %q",
		snapshot.Name, snapshot.UID, snapshot.DeletionTimestamp, snapshot.Finalizers, message)
}

// leftSnapshots lists the VolumeSnapshots, as "kind: text".
func (w *world) leftSnapshots() (left []string) {
	snapshots, err := w.snapshotClient.List(w.s.Ctx, metav1.ListOptions{})
	w.s.Must(err)
	for _, snapshot := range snapshots.Items {
		left = append(left, stuck+": "+describeSnapshot(&snapshot))
	}
	return left
}

// leakedSnapshots lists those in the backend that no Warning has named, as "kind: text".
func (w *world) leakedSnapshots() (left []string) {
	for _, snapshot := range w.s.Driver.Snapshots() {
		if !has(&w.snapshotsGivenUp, snapshot.Name) {
			left = append(left, fmt.Sprintf("%s: %s (%s) of volume %s", leaked, snapshot.ID, snapshot.Name, snapshot.SourceVolume))
		}
	}
	return left
}

// leftContents lists the driver's contents, as "kind: text".
func (w *world) leftContents() (left []string) {
	contents, err := w.s.SnapshotClient().VolumeSnapshotContents().List(w.s.Ctx, metav1.ListOptions{})
	w.s.Must(err)
	for _, c := range contents.Items {
		if c.Spec.Driver == w.s.DriverName {
			left = append(left, fmt.Sprintf("%s: content %s, with the annotations %v", stuck, c.Name, c.Annotations))
		}
	}
	return left
}
