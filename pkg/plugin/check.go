package plugin

import (
	"errors"

	"github.com/spf13/cobra"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/objects"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/preflight"
)

// check prints what applying some manifests would do to the cluster.
func (s *session) check(cmd *cobra.Command, manifests []byte, namespace, image string) error {
	set, err := objects.Read(manifests, namespace)
	if err != nil {
		return err
	}
	if len(set.Workloads) == 0 {
		return errors.New("the input has no Deployment, StatefulSet or DaemonSet to compare with the cluster")
	}
	client, _, err := s.connect()
	if err != nil {
		return err
	}
	cluster, err := s.survey()
	if err != nil {
		return err
	}
	installation, err := cluster.CheckUp(cmd.Context())
	if err != nil {
		return err
	}
	report, err := preflight.Check(cmd.Context(), client, installation, set)
	if err != nil {
		return err
	}
	if len(report.Findings) > 0 {
		s.exit = exitStuck
	}
	return show(cmd.OutOrStdout(), "", report, func(p *page, report preflight.Report) { printPreflight(p, report, image) })
}

func printPreflight(p *page, report preflight.Report, image string) {
	for _, w := range report.Workloads {
		p.row(w.Workload, w.Effect)
	}
	for _, f := range report.Findings {
		p.finding(f.Why, f.Fix)
	}
	if len(report.Findings) == 0 {
		p.row()
		p.row("Nothing stands in the way.")
		p.row("Not checked: whether the nodes can pull " + image + ". To use another image, pass --image.")
	}
	p.unread(report.Unread)
}
