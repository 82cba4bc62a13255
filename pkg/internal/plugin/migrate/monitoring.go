package migrate

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v3"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
)

const (
	monitoringAPI = "monitoring.coreos.com/v1"
	metricsPort   = 9811
	// On the host's network, each workload starts at a port of its own in this range, which ends below the NodePorts.
	firstHostPort, hostPorts = 20000, 9000
)

type (
	monitoringObject[Spec any] struct {
		APIVersion string `yaml:"apiVersion"`
		Kind       string `yaml:"kind"`
		Metadata   struct {
			ref    `yaml:",inline"`
			Labels map[string]string `yaml:"labels,omitempty"`
		} `yaml:"metadata"`
		Spec Spec `yaml:"spec"`
	}
	podMonitor struct {
		Selector  *yaml.Node `yaml:"selector"`
		Endpoints []endpoint `yaml:"podMetricsEndpoints"`
	}
	endpoint struct {
		Port        string       `yaml:"port,omitempty"`
		Path        string       `yaml:"path"`
		Relabelings []relabeling `yaml:"relabelings"`
	}
	relabeling struct {
		Action       string   `yaml:"action"`
		SourceLabels []string `yaml:"sourceLabels,flow,omitempty"`
		Regex        string   `yaml:"regex,omitempty"`
		TargetLabel  string   `yaml:"targetLabel,omitempty"`
		Replacement  string   `yaml:"replacement,omitempty"`
	}
)

func (w *workload) usesHostNetwork() bool {
	return manifest.Text(w.pod, "spec", "hostNetwork") == "true"
}

// exposeMetrics gives an Outrigger an HTTP server that Prometheus can reach, unless it has one.
func (w *workload) exposeMetrics(s *sidecar) error {
	address := cmp.Or(s.value("http-endpoint"), s.value("metrics-address"))
	if address == "" {
		address = ":" + w.freePort()
		s.args.set("http-endpoint", address)
		w.notef("container %s serves its metrics at port %s.", s.name, s.port())
	}
	host, port, _ := net.SplitHostPort(address)
	if _, err := strconv.Atoi(port); err != nil || host == "localhost" || net.ParseIP(host).IsLoopback() {
		return fmt.Errorf("--monitoring cannot reach its metrics at %q; add --arg=--http-endpoint=:PORT", address)
	}
	// On the host's network a declared port is a host port, and could keep the pod from being scheduled.
	if w.usesHostNetwork() || s.declaredPort() != nil {
		return nil
	}
	declared := &yaml.Node{Kind: yaml.MappingNode}
	manifest.Set(declared, "name", manifest.String("outrigger-"+port))
	manifest.Set(declared, "containerPort", manifest.Number(port))
	manifest.Set(s.node, "ports", manifest.List(append(manifest.Items(s.node, "ports"), declared)...))
	return nil
}

func (s *sidecar) declaredPort() *yaml.Node {
	for _, port := range manifest.Items(s.node, "ports") {
		if manifest.Text(port, "containerPort") == s.port() {
			return port
		}
	}
	return nil
}

// freePort returns a number that the pod does not mention.
func (w *workload) freePort() string {
	var mentioned strings.Builder
	manifest.Walk(w.pod, func(n *yaml.Node) { mentioned.WriteString(n.Value + " ") })
	port := metricsPort
	if w.usesHostNetwork() {
		port = firstHostPort + int(crc32.ChecksumIEEE([]byte(w.home+"/"+w.name()))%hostPorts)
	}
	for strings.Contains(mentioned.String(), strconv.Itoa(port)) {
		port++
	}
	return strconv.Itoa(port)
}

// endpointOf sets the job itself, so that the alerts still match if Kustomize renames the PodMonitor.
func endpointOf(s *sidecar, job string) endpoint {
	e := endpoint{Port: manifest.Text(s.declaredPort(), "name"), Path: cmp.Or(s.value("metrics-path"), "/metrics")}
	e.Relabelings = []relabeling{
		{Action: "keep", SourceLabels: []string{"__meta_kubernetes_pod_container_name"}, Regex: s.name},
		{Action: "replace", TargetLabel: "job", Replacement: job},
	}
	if e.Port != "" {
		return e
	}
	address := func(ip, host string) relabeling {
		source := []string{"__meta_kubernetes_pod_ip"}
		return relabeling{Action: "replace", SourceLabels: source, Regex: ip, TargetLabel: "__address__", Replacement: host + ":" + s.port()}
	}
	e.Relabelings = append(e.Relabelings, address("([^:]+)", "${1}"), address("(.*:.*)", "[${1}]"))
	return e
}

// monitor adds a PodMonitor and the alerts for a workload's Outriggers.
func (x *access) monitor(w *workload) error {
	name := "outrigger-" + w.name()
	job := w.home + "/" + name
	monitor := podMonitor{Selector: w.selector()}
	for _, s := range w.outriggers {
		if s.hasRole() {
			monitor.Endpoints = append(monitor.Endpoints, endpointOf(s, job))
		}
	}
	if !x.opts.Monitoring || len(monitor.Endpoints) == 0 {
		return nil
	}
	if monitor.Selector == nil {
		return fmt.Errorf("%s: --monitoring cannot select its pods; give them a label", w)
	}
	rules, err := alertsFor(w.outriggers, job, x.driversOf(w))
	if err != nil {
		return err
	}
	return cmp.Or(addMonitoring(x, w, "PodMonitor", name, monitor), addMonitoring(x, w, "PrometheusRule", name, rules))
}

func (w *workload) selector() *yaml.Node {
	if selector := manifest.Get(w.node, "spec", "selector"); slices.ContainsFunc(manifest.Keys(selector), isMatcher) {
		return manifest.Plain(selector)
	}
	labels := manifest.Get(w.pod, "metadata", "labels")
	if isEmpty(labels) {
		return nil
	}
	selector := &yaml.Node{Kind: yaml.MappingNode}
	manifest.Set(selector, "matchLabels", manifest.Plain(labels))
	return selector
}

func isMatcher(key string) bool { return key == "matchLabels" || key == "matchExpressions" }

func addMonitoring[Spec any](x *access, w *workload, kind, name string, spec Spec) error {
	id := ref{Kind: kind, Namespace: w.namespace(), Name: name}
	if x.taken[id] > 0 {
		w.notef("kept the %s %s that is there; remove it to get a new one.", kind, name)
		return nil
	}
	x.taken[id] = 1
	o := monitoringObject[Spec]{APIVersion: monitoringAPI, Kind: kind, Spec: spec}
	o.Metadata.Name, o.Metadata.Namespace, o.Metadata.Labels = name, w.namespace(), x.opts.MonitoringLabels
	n := &yaml.Node{}
	if err := n.Encode(o); err != nil {
		return fmt.Errorf("printing %s %s: %w", kind, name, err)
	}
	x.added = append(x.added, object{n, w.list})
	w.notef("added %s %s, which needs the Prometheus Operator.", kind, name)
	return nil
}
