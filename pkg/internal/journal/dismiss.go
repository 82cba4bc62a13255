package journal

import (
	"context"
	"slices"
	"strings"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// dismissalPoll is how often a writer looks for wellknown.AnnDismiss. It may not watch its journal.
const dismissalPoll = 5 * time.Second

// WatchDismissals passes on each open record that an administrator has asked to give up, until ctx ends.
// It makes no request while isIdle says that no record is being retried.
func (j *Journal) WatchDismissals(ctx context.Context, isIdle func() bool, dismiss func(Record)) {
	if j == nil || j.cfg.Store == nil {
		return
	}
	syncx.Every(ctx, dismissalPoll, func() {
		if isIdle() {
			return
		}
		records, err := j.dismissed(ctx)
		if err != nil {
			klog.FromContext(ctx).V(2).Info("Cannot look for dismissed records", "journal", j.name(), "err", err)
		}
		for _, record := range records {
			dismiss(record)
		}
	})
}

func (j *Journal) dismissed(ctx context.Context) ([]Record, error) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	o, err := j.cfg.Store.get(ctx)
	if o == nil || o.Annotations[wellknown.AnnDismiss] == "" {
		return nil, err
	}
	ids := strings.Split(o.Annotations[wellknown.AnnDismiss], ",")
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.DeleteFunc(j.doc.open(), func(record Record) bool { return !slices.Contains(ids, record.ID) }), nil
}
