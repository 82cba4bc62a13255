package health

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is pure.

// The first three limits are those of a claim's status. The last leaves room for the advice in an event's 1 KiB.
const (
	maxProblems = 16
	maxReason   = 256
	maxMessage  = 1024
	maxQuoted   = 500
)

// statuses has the worst first.
func statuses() []driver.HealthStatus {
	return []driver.HealthStatus{driver.DataLoss, driver.Inaccessible, driver.Degraded, driver.Abnormal}
}

// problems are safe to show, distinct, and have the worst first. A healthy volume has none.
type problems []driver.Problem

func tidy(reported []driver.Problem) problems {
	var all problems
	for _, p := range reported {
		isReason := len(p.Reason) <= maxReason && len(metavalidation.IsValidConditionReason(p.Reason)) == 0
		if p.Reason != "" && !isReason {
			p.Reason, p.Message = "", p.Reason+" "+p.Message
		}
		p.Message = report.Clean(p.Message, maxMessage)
		all = append(all, p)
	}
	slices.SortStableFunc(all, compare)
	all = slices.CompactFunc(all, func(a, b driver.Problem) bool { return compare(a, b) == 0 })
	return slices.Clone(all[:min(len(all), maxProblems)])
}

func compare(a, b driver.Problem) int {
	return cmp.Or(slices.Index(statuses(), a.Status)-slices.Index(statuses(), b.Status), cmp.Compare(a.Reason, b.Reason))
}

// identity changes when there is news. It leaves out the messages, which may have a time or a percentage.
func (all problems) identity() string {
	var names []string
	for _, p := range all {
		names = append(names, string(p.Status)+"/"+p.Reason)
	}
	return strings.Join(names, " ")
}

// worstIn reads an identity. An event of upstream's has none.
func worstIn(identity string) driver.HealthStatus {
	first, _, _ := strings.Cut(identity, "/")
	if status := driver.HealthStatus(first); slices.Contains(statuses(), status) {
		return status
	}
	return driver.Abnormal
}

// warning is what a claim's owner reads. There must be a problem.
func (all problems) warning(volume string) string {
	state := "is not healthy"
	advice := "Back up its data if you can, and ask the storage's administrator to check it."
	switch all[0].Status {
	case driver.DataLoss:
		state = "has lost data, or may have"
		advice = "Keep its snapshots and backups, and ask the storage's administrator to check it. Restore only into a new claim."
	case driver.Inaccessible:
		state, advice = "cannot be reached", "Ask the storage's administrator to check it."
	case driver.Degraded:
		state = "is degraded"
	case driver.Abnormal:
	}
	return fmt.Sprintf("The driver reports that volume %s %s%s. %s Keep the claim: deleting it can delete the data.",
		volume, state, all.quote(), advice)
}

func (all problems) quote() string {
	var parts []string
	for _, p := range all {
		if text := strings.Trim(p.Reason+": "+p.Message, ":. "); text != "" {
			parts = append(parts, text)
		}
	}
	if len(parts) == 0 {
		return ""
	}
	return " (" + report.Clean(strings.Join(parts, "; "), maxQuoted) + ")"
}

// conditions are for a claim's status, which has no word for Abnormal. A VolumeCondition, which has no reason, gets the mildest.
// CSI forbids a guess at what a later status means, so that is only in the Warning.
func (all problems) conditions() (conditions []corev1.VolumeHealthCondition) {
	for _, p := range all {
		condition := corev1.VolumeHealthCondition{
			Status: corev1.VolumeHealthStatusType(p.Status), Reason: cmp.Or(p.Reason, "Unspecified"), Message: p.Message,
		}
		if p.Status == driver.Abnormal && p.Reason != "" {
			continue
		}
		if p.Status == driver.Abnormal {
			condition.Status, condition.Reason = corev1.VolumeHealthDegraded, wellknown.ReasonVolumeAbnormal
		}
		if !slices.ContainsFunc(conditions, func(other corev1.VolumeHealthCondition) bool { return isSame(condition, other) }) {
			conditions = append(conditions, condition)
		}
	}
	return conditions
}

func isSame(a, b corev1.VolumeHealthCondition) bool {
	return a.Status == b.Status && a.Reason == b.Reason
}
