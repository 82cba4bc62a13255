package audit

import (
	"context"
	"fmt"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	// warnAgain is how often a Warning is repeated, before its event expires.
	warnAgain = 30 * time.Minute
	// maxWarnings bounds the volumes that one pass warns of.
	maxWarnings = 100
)

func (a *auditor) warnOfMissing() {
	warned, sent := map[string]time.Time{}, 0
	for _, f := range a.report.Volumes.Findings {
		if f.Kind != findings.MissingVolume {
			continue
		}
		warned[f.Object] = a.warned[f.Object]
		isDue := time.Since(warned[f.Object]) >= warnAgain && sent < maxWarnings && a.report.Volumes.Failure == ""
		if pv := a.cluster.Volumes.Get(f.Object); pv != nil && isDue {
			a.warn(pv, f)
			warned[f.Object] = time.Now()
			sent++
		}
	}
	a.warned = warned
}

func (a *auditor) warn(pv *corev1.PersistentVolume, f findings.Finding) {
	message := fmt.Sprintf("The backend has not listed volume %s of PV %s since %s, and %s. If it was deleted there, its data is gone: "+
		"restore it in the backend or from a backup. Outrigger changes nothing.",
		report.Clean(f.Handle, 256), pv.Name, f.FirstSeen.Format(time.RFC3339), f.Proof.Words())
	a.events.Warning(report.Volume(pv), wellknown.ReasonVolumeMissing, message)
	if ref := pv.Spec.ClaimRef; ref != nil && pv.Status.Phase == corev1.VolumeBound {
		a.events.Warning(report.Claim(ref.Namespace, ref.Name, ref.UID), wellknown.ReasonVolumeMissing, message)
	}
}

// metrics outlives the auditor's terms. Only a leader's are other than zero.
type metrics struct {
	count, bytes, notices *prometheus.GaugeVec
	failing, last         prometheus.Gauge
}

func newMetrics(registry prometheus.Registerer) *metrics {
	options := func(name, help string) prometheus.GaugeOpts { return prometheus.GaugeOpts{Name: name, Help: help} }
	byKind := []string{"kind"}
	m := &metrics{
		count:   prometheus.NewGaugeVec(options("outrigger_audit_findings", "How backend and cluster differ. 0 on a standby."), byKind),
		bytes:   prometheus.NewGaugeVec(options("outrigger_audit_finding_bytes", "Size of the storage that the findings are about."), byKind),
		notices: prometheus.NewGaugeVec(options("outrigger_audit_notices", "Entries of the audit's report that raise no alert."), byKind),
		failing: prometheus.NewGauge(options("outrigger_audit_failing", "1 if the latest audit concluded nothing, or could not be stored.")),
		last:    prometheus.NewGauge(options("outrigger_audit_last_pass_timestamp_seconds", "When the latest audit ended.")),
	}
	registry.MustRegister(m.count, m.bytes, m.notices, m.failing, m.last)
	m.reset()
	return m
}

func (m *metrics) reset() { m.show(findings.Report{}) }

func (m *metrics) show(r findings.Report) {
	for _, kind := range findings.Kinds() {
		volumes, snapshots := r.Volumes.Totals[kind], r.Snapshots.Totals[kind]
		// The role that watches health has its own metric for that.
		if !kind.IsProblem() || kind == findings.UnhealthyVolume {
			m.notices.WithLabelValues(string(kind)).Set(float64(volumes.Count + snapshots.Count))
			continue
		}
		m.count.WithLabelValues(string(kind)).Set(float64(volumes.Count + snapshots.Count))
		m.bytes.WithLabelValues(string(kind)).Set(float64(volumes.Bytes + snapshots.Bytes))
	}
	failing := 0.0
	if r.Volumes.Failure != "" || r.Snapshots.Failure != "" {
		failing = 1
	}
	m.failing.Set(failing)
	m.last.Set(float64(max(r.Tried.Unix(), 0)))
}

const requestTimeout = 30 * time.Second

// store is the ConfigMap with the report and the ignore list.
type store struct {
	client typedcorev1.ConfigMapInterface
	name   string
}

// get returns an empty one, without a resource version, if it does not exist.
func (s store) get(ctx context.Context) (*corev1.ConfigMap, error) {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	cm, err := s.client.Get(ctx, s.name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: s.name}}, nil
	}
	if err != nil {
		return nil, cannotRead("ConfigMap "+s.name, err)
	}
	return cm, nil
}

func (s store) ignoreList(ctx context.Context) (findings.IgnoreList, error) {
	cm, err := s.get(ctx)
	if err != nil {
		return findings.IgnoreList{}, err
	}
	return findings.ParseIgnoreList(cm.Data[findings.IgnoreKey]), nil
}

func (s store) save(ctx context.Context, report findings.Report) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		cm, err := s.get(ctx)
		if err != nil {
			return err
		}
		metav1.SetMetaDataLabel(&cm.ObjectMeta, wellknown.LabelAudit, "true")
		metav1.SetMetaDataAnnotation(&cm.ObjectMeta, wellknown.AnnDriver, report.Driver)
		if err := findings.Write(cm, report); err != nil {
			return err
		}
		if cm.ResourceVersion == "" {
			_, err = s.client.Create(ctx, cm, metav1.CreateOptions{})
		} else {
			_, err = s.client.Update(ctx, cm, metav1.UpdateOptions{})
		}
		return err
	})
}
