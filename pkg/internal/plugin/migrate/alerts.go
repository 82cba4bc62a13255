package migrate

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/charts"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

type (
	prometheusRule struct {
		Groups []ruleGroup `yaml:"groups"`
	}
	ruleGroup struct {
		Name  string      `yaml:"name"`
		Rules []alertRule `yaml:"rules"`
	}
	alertRule struct {
		Alert       string            `yaml:"alert"`
		Expr        string            `yaml:"expr"`
		For         string            `yaml:"for,omitempty"`
		Labels      map[string]string `yaml:"labels"`
		Annotations map[string]string `yaml:"annotations"`
	}
)

// alertsFor returns those of the chart's alerts that concern some Outriggers.
func alertsFor(outriggers []*sidecar, job string, drivers []string) (prometheusRule, error) {
	var alerts []struct{ Alert, Needs, Expr, For, Severity, Summary, Runbook string }
	var chart struct{ Home string }
	if err := cmp.Or(yaml.Unmarshal([]byte(charts.Alerts), &alerts), yaml.Unmarshal([]byte(charts.Metadata), &chart)); err != nil {
		return prometheusRule{}, fmt.Errorf("reading the chart's alerts: %w", err)
	}
	group := ruleGroup{Name: strings.Join(append([]string{"outrigger"}, drivers...), ".")}
	for _, a := range alerts {
		if !slices.ContainsFunc(outriggers, func(s *sidecar) bool { return s.hasFeature(a.Needs) }) {
			continue
		}
		rule := alertRule{
			Alert: a.Alert, Expr: strings.ReplaceAll(a.Expr, "SELECTOR", fmt.Sprintf("job=%q", job)), For: a.For,
			Labels: map[string]string{"severity": a.Severity},
			Annotations: map[string]string{
				"summary": a.Summary, "runbook": a.Runbook, "runbook_url": chart.Home + "/blob/main/docs/metrics.md#" + strings.ToLower(a.Alert),
			},
		}
		if len(drivers) == 1 {
			rule.Labels["driver"] = drivers[0]
		}
		group.Rules = append(group.Rules, rule)
	}
	return prometheusRule{Groups: []ruleGroup{group}}, nil
}

// hasFeature answers an alert's "needs", which is a role, a journal or a condition.
func (s *sidecar) hasFeature(feature string) bool {
	name := strings.TrimSuffix(feature, ".enabled")
	if _, isRole := roles.All().Named(name); isRole {
		_, runs := s.runningRoles().Named(name)
		return runs
	}
	if feature == "journal" {
		return s.holds(role.Journaled) && slices.ContainsFunc(s.runningRoles(), func(spec role.Spec) bool { return spec.Journal != nil })
	}
	return s.holds(role.Condition(feature))
}
