package provision

import (
	"fmt"
	"strings"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file tells a claim's owner what place-with-source has done, or could do.

// announcePlace comes whether or not the pod fits, since upstream's provisioner may not read pods.
func (p *pass) announcePlace() {
	place := topology.PlaceOfCSI(p.record.Volume.GetAccessibleTopology())
	if !p.record.Intent.IsWithSource() || place == nil {
		return
	}
	message := fmt.Sprintf("The volume is where its source is (%s), so its pod can run only there. "+
		"If the pod stays Pending, let it run there: check its node selector, affinity, tolerations and other volumes, and the room there. "+
		"To use the data elsewhere, copy it to a claim without a data source.", place.Describe())
	p.creator.Events.NormalOnce(p.record.ClaimRef(), wellknown.ReasonPlacedWithSource, message, report.Fact{})
}

// explainPlace adds to the error of the last call what the source's place may have to do with it.
func (p *pass) explainPlace() error {
	err, sent := p.last.Err, p.record.Intent
	if !driver.Answered(err) {
		return err
	}
	if p.last.Kind == volume.NoRoom && sent.IsWithSource() {
		err = fmt.Errorf("no room where the source is (%s): %w", topology.Place(sent.Segments).Describe(), err)
	}
	advice := p.plan.Origin.Advice(sent)
	if p.plan.Origin.Unusable {
		// No other request can take this one's place until that is mended.
		advice = queue.RequeueOf(p.plan.Err).Hint
		err = queue.Retryf("%s; an earlier request is still tried: %w", p.plan.Err.Error(), err).WakeOn(plan.TopicTopology)
	}
	if advice == "" {
		return err
	}
	// It goes first, because a long hint is cut short.
	return queue.Retry(err).WithHint(strings.TrimSpace(advice + ". " + report.AddHint(err, "")))
}

// refusal is the last call's error for a claim that is handed back, whose Warning has no hint of its own.
func (p *pass) refusal() error {
	if advice := p.plan.Origin.Advice(p.record.Intent); advice != "" {
		return fmt.Errorf("%w. %s", p.last.Err, advice)
	}
	return p.last.Err
}
