package report

import (
	"context"
	"encoding/json"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
)

// Standing is an event that tells of a state. Its writer names it, so that a later process can keep it from expiring.
type Standing struct {
	Name                  string
	Object                corev1.ObjectReference
	Type, Reason, Message string
	Fact                  Fact
	// At is when the state was last seen.
	At time.Time
}

// Create stores a standing event, unless it is there.
func (e *Events) Create(ctx context.Context, s Standing) error {
	if err := e.awaitBudget(ctx, false); err != nil {
		return err
	}
	key := eventKey{object: s.Object, kind: s.Type, reason: s.Reason, fact: s.Fact}
	err := e.create(ctx, s.Name, pendingEvent{key: key, message: Clean(s.Message, 1024), count: 1, at: s.At})
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// Renew gives a standing event its present message and time, which puts off its expiry. Its count stays, since nothing has
// happened again. One that has expired is created anew.
func (e *Events) Renew(ctx context.Context, s Standing) error {
	if err := e.awaitBudget(ctx, false); err != nil {
		return err
	}
	patch, err := json.Marshal(struct {
		Message       string      `json:"message"`
		LastTimestamp metav1.Time `json:"lastTimestamp"`
	}{Clean(s.Message, 1024), metav1.NewTime(s.At)})
	if err != nil {
		return err
	}
	_, err = e.client.Events(s.Object.Namespace).Patch(ctx, s.Name, types.MergePatchType, patch, metav1.PatchOptions{})
	if apierrors.IsNotFound(err) {
		return e.Create(ctx, s)
	}
	return err
}

// SetStatusLine writes a role's line of a PV's message now, unless it is right. An empty text removes it.
func SetStatusLine(ctx context.Context, cfg Config, pv *corev1.PersistentVolume, text string) error {
	message := compose(pv.Status.Message, prefixOf(cfg.Role), text)
	if !cfg.WriteStatus || message == pv.Status.Message {
		return nil
	}
	// Conditional, so that another role's line is not lost.
	_, err := cfg.Cluster.PatchVolume(ctx, pv, cluster.VolumePatch{
		Metadata: cluster.Metadata{ResourceVersion: pv.ResourceVersion},
		Status:   &cluster.VolumeStatus{Message: message},
	})
	return cluster.IgnoreNotFound(err)
}
