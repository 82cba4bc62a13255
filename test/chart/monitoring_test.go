package chart

import (
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const monitoring = "{podMonitor: {enabled: true}, alerts: {enabled: true}, dashboard: {enabled: true}, auditor: {enabled: true}}"

type operatorObject[Spec any] struct {
	metav1.TypeMeta `json:",inline"`
	Metadata        metav1.ObjectMeta `json:"metadata"`
	Spec            Spec              `json:"spec"`
}

type alert struct {
	Alert       string            `json:"alert"`
	Expr        string            `json:"expr"`
	For         string            `json:"for"`
	Labels      map[string]string `json:"labels"`
	Annotations map[string]string `json:"annotations"`
}

func (m manifest) alerts(t *testing.T) []alert {
	t.Helper()
	type spec struct {
		Groups []struct {
			Name  string  `json:"name"`
			Rules []alert `json:"rules"`
		} `json:"groups"`
	}
	return one[operatorObject[spec]](t, m, "PrometheusRule").Spec.Groups[0].Rules
}

// queriedMetrics lists the metrics that the alerts and the dashboard read.
func (m manifest) queriedMetrics(t *testing.T) []string {
	t.Helper()
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(one[corev1.ConfigMap](t, m, "ConfigMap").Data["outrigger.json"]), &dashboard); err != nil {
		t.Fatalf("the dashboard: %v", err)
	}
	var queries, names []string
	for _, panel := range dashboard.Panels {
		queries = append(queries, panel.Targets[0].Expr)
	}
	for _, alert := range m.alerts(t) {
		queries = append(queries, alert.Expr)
	}
	series := regexp.MustCompile(`(\w+)\{job=`)
	for _, query := range queries {
		matches := series.FindAllStringSubmatch(query, -1)
		if matches == nil {
			t.Errorf("the query %s is not limited to a job", query)
		}
		for _, match := range matches {
			names = append(names, match[1])
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func TestThePodMonitorScrapesTheSidecarAsTheJobThatAlertsSelect(t *testing.T) {
	t.Parallel()
	type spec struct {
		Selector  metav1.LabelSelector `json:"selector"`
		Endpoints []map[string]string  `json:"podMetricsEndpoints"`
	}
	m := render(t, monitoring)
	monitor := one[operatorObject[spec]](t, m, "PodMonitor")
	wantYAML(t, monitor.Spec.Selector, "matchLabels: {app.kubernetes.io/name: outrigger, app.kubernetes.io/instance: x}")
	wantYAML(t, monitor.Spec.Endpoints, "[{path: /metrics, port: "+m.container(t, "outrigger").Ports[0].Name+"}]")
	job := `{job="` + monitor.Metadata.Namespace + "/" + monitor.Metadata.Name + `"`
	for _, alert := range m.alerts(t) {
		if !strings.Contains(alert.Expr, job) {
			t.Errorf("%s does not select %s}: %s", alert.Alert, job, alert.Expr)
		}
	}
}

func TestEachAlertHasItsRunbookLineInTheDocs(t *testing.T) {
	t.Parallel()
	docs := strings.Join(strings.Fields(strings.ReplaceAll(readFile(t, "docs/metrics.md"), "`", `"`)), " ")
	alerts := render(t, monitoring).alerts(t)
	sections := strings.Split(docs, "### ")[1:]
	if len(sections) != len(alerts) {
		t.Fatalf("the runbook has %d sections for %d alerts", len(sections), len(alerts))
	}
	for i, alert := range alerts {
		line := alert.Annotations["runbook"]
		if line == "" || !strings.HasPrefix(sections[i], alert.Alert+" ") || !strings.Contains(sections[i], line) {
			t.Errorf("%s says %q, but the docs say %q", alert.Alert, line, sections[i])
		}
	}
}

func TestAlertsFollowTheFeatures(t *testing.T) {
	t.Parallel()
	var names []string
	values := `{mode: DaemonSet, journal: {mode: "off"}, alerts: {enabled: true, selector: 'app="csi"', disabled: [OutriggerWorkStuck]}}`
	for _, alert := range render(t, values).alerts(t) {
		names = append(names, alert.Alert)
		if !strings.Contains(alert.Expr, `{app="csi"`) {
			t.Errorf("%s ignores the selector: %s", alert.Alert, alert.Expr)
		}
	}
	wantYAML(t, names, "[OutriggerAbsent, OutriggerDriverDown, OutriggerRoleOff, OutriggerDriverErrors, OutriggerTrashFull]")
}
