package survey

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func (s *Survey) fetchWorkload(ctx context.Context, ref diagnose.Ref) error {
	if ref.Kind == diagnose.StatefulSets {
		set, err := s.client.AppsV1().StatefulSets(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
		if err == nil {
			s.state.Workload = new(diagnose.StatefulSetAsWorkload(*set))
		}
		return err
	}
	deployment, err := s.client.AppsV1().Deployments(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err == nil {
		s.state.Workload = new(diagnose.DeploymentAsWorkload(*deployment))
	}
	return err
}

// readAudits passes over a report that cannot be read, for which the audit's Warnings stand in, and over a backup's copy.
func (s *Survey) readAudits(ctx context.Context) {
	labelled := metav1.ListOptions{LabelSelector: wellknown.LabelAudit}
	maps, _ := selected[corev1.ConfigMap](ctx, s, diagnose.Journals, s.client.CoreV1().ConfigMaps("").List, labelled)
	for _, cm := range maps {
		if report, err := findings.Read(&cm); err == nil && cm.Name == wellknown.AuditName(report.Driver, report.Node) {
			s.state.Audits = append(s.state.Audits, report)
		}
	}
}

// readAllNodes lists the nodes' metadata, if a claim that was read has its volume on one node.
func (s *Survey) readAllNodes(ctx context.Context) {
	volumes := map[string]*corev1.PersistentVolume{}
	for i := range s.state.Volumes {
		volumes[s.state.Volumes[i].Name] = &s.state.Volumes[i]
	}
	isNodeLocal := func(c corev1.PersistentVolumeClaim) bool {
		pv := volumes[c.Spec.VolumeName]
		return pv != nil && diagnose.HomeNode(pv, &c) != ""
	}
	if !slices.ContainsFunc(s.state.Claims, isNodeLocal) {
		return
	}
	resource := s.meta.Resource(corev1.SchemeGroupVersion.WithResource(string(diagnose.Nodes)))
	nodes, _ := selected[metav1.PartialObjectMetadata](ctx, s, diagnose.Nodes, resource.List, metav1.ListOptions{})
	if s.state.Unread[diagnose.Nodes] != "" {
		return
	}
	s.state.AllNodes = []*corev1.Node{}
	for _, node := range nodes {
		s.state.AllNodes = append(s.state.AllNodes, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: node.Name, Labels: node.Labels}})
	}
}
