package resize

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/resize/mutable"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// A change of attributes class and a class's mutable keys use the same call. This file makes the modifier a mutable.Modifier.

// classMemory is how long one read of an attributes class serves all the volumes that have it.
const classMemory = time.Second

// readNames are the names of an attributes class's parameters.
type readNames struct {
	names []string
	at    time.Time
}

func (x *modifier) TakeTurn(ctx context.Context, volume string) (end func(), err error) {
	return x.turns.Lock(ctx, volume)
}

func (x *modifier) MayLandFor(pv *corev1.PersistentVolume) time.Duration {
	handle := x.env.Cluster.Scope.Handle(pv)
	if translate.AppliedOf(pv).Sending {
		x.calls.late.Inherit(handle)
	}
	return x.calls.late.Left(handle)
}

func (x *modifier) OnChange(f func()) (cancel func()) { return x.driver.OnChange(f) }

func (x *modifier) Overridden(ctx context.Context, pv *corev1.PersistentVolume) ([]string, error) {
	var overridden []string
	for _, class := range []string{ptr.Deref(pv.Spec.VolumeAttributesClassName, ""), targetOf(x.claims.of(pv))} {
		names, err := x.namesIn(ctx, class)
		if err != nil {
			return nil, err
		}
		overridden = append(overridden, names...)
	}
	return overridden, nil
}

// targetOf returns the class that a claim, which may be nil, is being changed to, or "".
func targetOf(claim *corev1.PersistentVolumeClaim) string {
	if claim == nil {
		return ""
	}
	change := claim.Status.ModifyVolumeStatus
	if change == nil || change.Status != corev1.PersistentVolumeClaimModifyVolumeInProgress {
		return ""
	}
	return change.TargetVolumeAttributesClassName
}

func (x *modifier) namesIn(ctx context.Context, class string) ([]string, error) {
	if class == "" {
		return nil, nil
	}
	if last := x.read.Get(class); last != nil && time.Since(last.at) < classMemory {
		return last.names, nil
	}
	names, err := queue.CheckOrPoll(ctx, "names/"+class, func(ctx context.Context) ([]string, error) {
		found, err := x.env.Cluster.AttributesClass(ctx, class)
		if apierrors.IsNotFound(err) {
			return nil, nil
		}
		if err != nil {
			return nil, fmt.Errorf("cannot tell which mutable keys VolumeAttributesClass %s overrides: %w", class, err)
		}
		return slices.Collect(maps.Keys(found.Parameters)), nil
	})
	if err == nil {
		x.read.Set(class, &readNames{names, time.Now()})
	}
	return names, err
}

func (x *modifier) Send(ctx context.Context, pv *corev1.PersistentVolume, parameters map[string]string) error {
	if err := x.driver.Ready(); err != nil {
		return err
	}
	defer x.calls.begin(x.env.Cluster.Scope.Handle(pv))()
	const ifInvalid = "Correct the value that the key reads, or the key on the class; either is tried at once"
	return x.call(ctx, pv, parameters, x.extraMetadata || hasDriversTemplate(parameters), ifInvalid)
}

// hasDriversTemplate reports whether the driver fills a value in by itself. Without the claim's name it would fill in nothing.
func hasDriversTemplate(parameters map[string]string) bool {
	for name, value := range parameters {
		if place.Expands(name) && strings.Contains(value, "{{") {
			return true
		}
	}
	return false
}

// awaitMutableCall keeps a call for mutable keys that got no answer from landing after that of a class, which would never be repeated.
func (x *modifier) awaitMutableCall(pv *corev1.PersistentVolume) error {
	if x.MayLandFor(pv) == 0 || !translate.AppliedOf(pv).Sending {
		return nil
	}
	const why = "the change waits for --late-call-wait, since an earlier call for this volume may still take effect"
	return x.calls.late.Await(x.env.Cluster.Scope.Handle(pv), why)
}

// override notes, before a class's call, that the values of the mutable keys which it also has are no longer known.
func (x *modifier) override(ctx context.Context, pv *corev1.PersistentVolume, parameters map[string]string) error {
	applied := translate.AppliedOf(pv)
	left := applied.Without(slices.Collect(maps.Keys(parameters))...)
	if len(left.Values) == len(applied.Values) {
		return nil
	}
	return mutable.Store(ctx, x.env.Cluster, pv, left)
}
