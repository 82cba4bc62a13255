package main

import (
	"go/ast"
	"go/types"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/charts"
)

func writeMetrics(p *page) {
	const queues = "pkg/internal/roles/queues.go"
	p.title("Metrics and alerts", "the metrics' Help in pkg, "+queues+" and charts/outrigger/files/alerts.yaml")
	p.add("[Monitor](monitoring.md) says how to collect them. [How it works](how-it-works.md) explains roles and the journal.")
	files := p.parse("pkg")
	var own, upstreams []entry
	for _, metric := range sorted(metricsIn(files)) {
		if strings.HasPrefix(metric.name, "outrigger_") {
			own = append(own, metric)
		} else {
			upstreams = append(upstreams, metric)
		}
	}
	p.add("## Outrigger's metrics")
	p.table(own, "Name", "Labels", "Meaning")
	p.add("## Upstream's metrics", "These keep upstream's names and labels, so existing dashboards work. One target serves all roles.")
	ofLibraries := slices.Concat(p.listed("pkg/internal/controller/provision/library/library.go"), p.listed("pkg/app/http.go"))
	p.table(sorted(append(upstreams, ofLibraries...)), "Name", "Labels", "Meaning")
	p.add("## Queues", "These are the values of a queue's label `name`.")
	p.table(p.listedFor(queues, queuesIn(files)), "Queue", "Holds")
	p.add("## Alerts", "Each has the label `driver`. The chart's value `alerts.disabled` leaves alerts out.")
	p.alerts()
}

var metricName = regexp.MustCompile(`^[a-z]+(_[a-z0-9]+)+$`)

// metricsIn reads the files that use Prometheus. There, a name in snake case is a metric's if it is
// the field Name or a call's first argument, and its Help comes next.
func metricsIn(files []*ast.File) (metrics []entry) {
	isPrometheus := func(i *ast.ImportSpec) bool { return strings.Contains(i.Path.Value, "client_golang/prometheus") }
	for _, file := range files {
		if !slices.ContainsFunc(file.Imports, isPrometheus) {
			continue
		}
		ast.PreorderStack(file, nil, func(node ast.Node, parents []ast.Node) bool {
			if name, help := nameAndHelp(node); metricName.MatchString(name) {
				metrics = append(metrics, entry{name: name, detail: strings.Join(labelsOf(parents), ", "), text: help})
			}
			return true
		})
	}
	return metrics
}

func nameAndHelp(node ast.Node) (name, help string) {
	switch node := node.(type) {
	case *ast.CompositeLit:
		return textOf(field(node, "Name"), nil), textOf(field(node, "Help"), nil)
	case *ast.CallExpr:
		if len(node.Args) > 1 {
			return textOf(node.Args[0], nil), textOf(node.Args[1], nil)
		}
	}
	return "", ""
}

func field(literal *ast.CompositeLit, name string) ast.Expr {
	for _, element := range literal.Elts {
		if pair, ok := element.(*ast.KeyValueExpr); ok && types.ExprString(pair.Key) == name {
			return pair.Value
		}
	}
	return nil
}

// labelsOf looks in the statement or the field that defines a metric, and in the function's variables that this uses.
func labelsOf(parents []ast.Node) []string {
	variables := map[string]ast.Expr{}
	for _, assignment := range nodes[*ast.AssignStmt](parents[1]) {
		if name := types.ExprString(assignment.Lhs[0]); variables[name] == nil {
			variables[name] = assignment.Rhs[0]
		}
	}
	for _, parent := range slices.Backward(parents) {
		switch parent := parent.(type) {
		case *ast.AssignStmt:
			return labelsIn(parent.Rhs[0], variables)
		case *ast.KeyValueExpr:
			return labelsIn(parent.Value, variables)
		case ast.Stmt:
			return labelsIn(parent, variables)
		}
	}
	return nil
}

// labelsIn follows each variable once.
func labelsIn(node ast.Node, variables map[string]ast.Expr) (labels []string) {
	for _, literal := range nodes[*ast.CompositeLit](node) {
		if kind := types.ExprString(literal.Type); kind != "[]string" && kind != "prometheus.Labels" {
			continue
		}
		for _, element := range literal.Elts {
			if pair, ok := element.(*ast.KeyValueExpr); ok {
				element = pair.Key
			}
			labels = append(labels, code(textOf(element, nil)))
		}
	}
	for _, name := range nodes[*ast.Ident](node) {
		if value, found := variables[name.Name]; found {
			delete(variables, name.Name)
			labels = append(labels, labelsIn(value, variables)...)
		}
	}
	return labels
}

// queuesIn returns the names in a queue.Config, in a field named queue, and among the arguments of a newQueue.
func queuesIn(files []*ast.File) (names []string) {
	files = slices.DeleteFunc(slices.Clone(files), func(file *ast.File) bool { return file.Name.Name == "example" })
	var candidates []ast.Expr
	for _, literal := range nodes[*ast.CompositeLit](files...) {
		if strings.HasPrefix(types.ExprString(literal.Type), "queue.Config[") {
			candidates = append(candidates, field(literal, "Name"))
		}
		candidates = append(candidates, field(literal, "queue"))
	}
	for _, call := range nodes[*ast.CallExpr](files...) {
		if strings.HasSuffix(types.ExprString(call.Fun), ".newQueue") {
			candidates = append(candidates, call.Args...)
		}
	}
	for _, candidate := range candidates {
		name := textOf(candidate, nil)
		if strings.HasPrefix(name, "-") {
			name = "<driver>" + name
		}
		if name != "" {
			names = append(names, name)
		}
	}
	return names
}

func (p *page) alerts() {
	var alerts []struct{ Alert, Expr, For, Severity, Summary, Runbook, Note string }
	if err := yaml.Unmarshal([]byte(charts.Alerts), &alerts); err != nil {
		p.fail("the chart's alerts: %w", err)
	}
	placeholder := regexp.MustCompile(`\{\{ \$(?:labels\.)?(\w+).*?\}\}`)
	withoutSelector := strings.NewReplacer("{SELECTOR}", "", "SELECTOR, ", "")
	for _, a := range alerts {
		if a.Summary == "" || a.Runbook == "" {
			p.fail("%s needs a summary and a runbook", a.Alert)
		}
		when := a.Severity
		if a.For != "" {
			when += ", after " + a.For
		}
		summary := placeholder.ReplaceAllString(a.Summary, "`<$1>`")
		p.add("### "+a.Alert, strings.TrimSpace(summary+" ("+when+") "+a.Note), fenced("promql", withoutSelector.Replace(a.Expr)),
			strings.ReplaceAll(a.Runbook, `"`, "`"))
	}
}
