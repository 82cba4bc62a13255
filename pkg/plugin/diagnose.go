package plugin

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
)

func (s *session) explainCommand() *cobra.Command {
	var output format
	var everywhere bool
	cmd := &cobra.Command{
		Use:               "explain (pvc/NAME | pv/NAME | pod/NAME | volumesnapshot/NAME | statefulset/NAME | deployment/NAME)",
		Short:             "Say where a claim, a volume, a pod, a snapshot or a workload is stuck, why, and what to do",
		Long:              explainHelp,
		Example:           "  kubectl outrigger explain pvc/data -n shop\n  kubectl outrigger explain pod/web-0 -o json",
		ValidArgsFunction: s.completeTarget,
		RunE: func(cmd *cobra.Command, args []string) error {
			target, err := parseTarget(args)
			if err != nil {
				return err
			}
			cluster, err := s.survey()
			if err != nil {
				return err
			}
			if target.Kind != diagnose.Volumes && everywhere {
				target, err = cluster.Locate(cmd.Context(), target)
			} else if target.Kind != diagnose.Volumes {
				target.Namespace, _, err = s.kube.ToRawKubeConfigLoader().Namespace()
			}
			if err != nil {
				return err
			}
			report, err := cluster.Explain(cmd.Context(), target)
			if err != nil {
				return err
			}
			s.exit = map[diagnose.Verdict]int{diagnose.OK: exitOK, diagnose.Waiting: exitWaiting, diagnose.Stuck: exitStuck}[report.Verdict]
			return show(cmd.OutOrStdout(), output, report, printReport)
		},
	}
	output.addTo(cmd)
	cmd.Flags().BoolVarP(&everywhere, "all-namespaces", "A", false, "Look for the name in every namespace")
	return cmd
}

func kindOf(word string) diagnose.Kind {
	switch strings.TrimSuffix(strings.TrimSuffix(strings.ToLower(word), ".apps"), "s") {
	case "st", "statefulset": // "sts" has lost its s
		return diagnose.StatefulSets
	case "deploy", "deployment":
		return diagnose.Deployments
	case "pvc", "persistentvolumeclaim":
		return diagnose.Claims
	case "pv", "persistentvolume":
		return diagnose.Volumes
	case "v", "volumesnapshot": // "vs" has lost its s
		return diagnose.Snapshots
	case "po", "pod":
		return diagnose.Pods
	}
	return ""
}

// parseTarget takes "kind/name" or "kind name", as kubectl does.
func parseTarget(args []string) (diagnose.Ref, error) {
	const forms = "pvc/NAME, pv/NAME, pod/NAME, volumesnapshot/NAME, statefulset/NAME or deployment/NAME"
	parts := strings.Split(strings.Join(args, "/"), "/")
	if len(parts) != 2 || parts[1] == "" {
		return diagnose.Ref{}, errors.New("name one object, as " + forms)
	}
	if kindOf(parts[0]) == "" {
		return diagnose.Ref{}, fmt.Errorf("cannot explain a %q; use %s", parts[0], forms)
	}
	return diagnose.Ref{Kind: kindOf(parts[0]), Name: parts[1]}, nil
}

func printReport(p *page, r diagnose.Report) {
	verdict := map[diagnose.Verdict]string{diagnose.OK: " is fine.", diagnose.Waiting: " is waiting.", diagnose.Stuck: " is stuck."}[r.Verdict]
	if r.Verdict == diagnose.OK && len(r.Unread) > 0 {
		verdict = " is fine, as far as could be read."
	}
	if r.OnlyWarns() {
		verdict = " has a Warning."
	}
	p.row(r.Object + verdict)
	p.row()
	for _, step := range r.Path {
		// An attachment's name is a hash of 64 digits.
		if step.Kind == "attachment" && len(step.Name) > 40 {
			step.Name = step.Name[:16] + "..."
		}
		p.row("  "+step.Kind, step.Name, step.State)
	}
	for _, f := range r.Findings {
		p.finding(f.Why, f.Fix)
	}
	p.unread(r.Unread)
}

func (s *session) statusCommand() *cobra.Command {
	var output format
	var everywhere, rollback bool
	cmd := &cobra.Command{
		Use:   "status [DRIVER]",
		Short: "Show each driver's leaders, volumes, failures, trash and unfinished requests",
		Long:  statusHelp,
		Example: `  kubectl outrigger status
  kubectl outrigger status csi.example.com --rollback`,
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: s.completeDriver,
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster, err := s.survey()
			if err != nil {
				return err
			}
			namespace := *s.kube.Namespace
			if everywhere {
				namespace = ""
			}
			status, err := cluster.Status(cmd.Context(), namespace)
			if err != nil {
				return err
			}
			if len(args) > 0 {
				status.Drivers = slices.DeleteFunc(status.Drivers, func(d *diagnose.Driver) bool { return d.Name != args[0] })
				status.Unassigned = nil
				if len(status.Drivers) == 0 {
					return fmt.Errorf("found no driver %q; leave the name out to see them all", args[0])
				}
			}
			if status.Failing() {
				s.exit = exitStuck
			}
			return show(cmd.OutOrStdout(), output, status, func(p *page, status diagnose.Status) { printStatus(p, status, rollback) })
		},
	}
	output.addTo(cmd)
	cmd.Flags().BoolVarP(&everywhere, "all-namespaces", "A", false, "Cover all namespaces, even if -n is given")
	cmd.Flags().BoolVar(&rollback, "rollback", false, "Also say whether a rollback to upstream's sidecars is clean now; -o always does")
	return cmd
}

func printStatus(p *page, status diagnose.Status, rollback bool) {
	printEach(p, status.Drivers, func(p *page, d *diagnose.Driver) {
		printCounts(p, d)
		if rollback {
			printRollback(p, d.Rollback)
		}
		printLists(p, d)
	})
	if len(status.Unassigned) > 0 {
		p.row()
		p.row("Claims without a driver")
		printFailures(p, status.Unassigned)
	}
	p.unread(status.Unread)
}

func printCounts(p *page, d *diagnose.Driver) {
	p.row(d.Name)
	if len(d.Leaders) == 0 {
		p.row("  leader", "no Lease seen: no election, or no controller")
	}
	for _, l := range d.Leaders {
		p.row("  "+l.Role, l.State)
	}
	p.row("  claims", counts(d.Claims))
	p.row("  volumes", counts(d.Volumes))
	p.row("  attachments", counts(d.Attachments))
	if len(d.Snapshots) > 0 {
		p.row("  snapshots", counts(d.Snapshots))
	}
	p.row("  journal", fmt.Sprintf("%d open", len(d.Records)))
}

func printRollback(p *page, r diagnose.Rollback) {
	p.row("  rollback", map[bool]string{true: "clean", false: "NOT clean"}[r.Clean])
	for _, line := range r.Blockers {
		p.row("", "! "+line)
	}
	for _, line := range r.Notes {
		p.row("", "- "+line)
	}
}

func printLists(p *page, d *diagnose.Driver) {
	printFailures(p, d.Failing)
	table(p, d.Trash, []string{"IN THE TRASH", "CLAIM", "SIZE", "DELETED AT"}, func(t diagnose.Trashed) []string {
		return []string{t.Volume, t.Claim, t.Size, timestamp(t.DeleteAt)}
	})
	table(p, d.Retained, []string{"RETAINED", "CLAIM", "SIZE", "REASON"}, func(r diagnose.Retained) []string {
		return []string{r.Volume, r.Claim, r.Size, r.Reason}
	})
	table(p, d.Records, []string{"OPEN RECORD", "CLAIM", "CLASS", "OPENED"}, func(r diagnose.Record) []string {
		return []string{r.Volume, r.Claim, r.Class, timestamp(r.Opened)}
	})
}

func printFailures(p *page, failures []diagnose.Failure) {
	table(p, failures, []string{"FAILING", "REASON", "WHY"}, func(f diagnose.Failure) []string {
		const width = 100
		if why := []rune(f.Why); len(why) > width {
			f.Why = string(why[:width-3]) + "..."
		}
		return []string{f.Object, f.Code, f.Why}
	})
}

func counts(byState map[string]int) string {
	var parts []string
	for _, state := range slices.Sorted(maps.Keys(byState)) {
		parts = append(parts, fmt.Sprintf("%d %s", byState[state], state))
	}
	return cmp.Or(strings.Join(parts, ", "), "none")
}

func (s *session) doctorCommand() *cobra.Command {
	var output format
	cmd := &cobra.Command{
		Use:               "doctor [DRIVER]",
		Short:             "Check a driver's installation, before a migration or after",
		Long:              doctorHelp,
		Example:           "  kubectl outrigger doctor csi.example.com",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: s.completeDriver,
		RunE: func(cmd *cobra.Command, args []string) error {
			cluster, err := s.survey()
			if err != nil {
				return err
			}
			installation, err := cluster.CheckUp(cmd.Context())
			if err != nil {
				return err
			}
			report, err := doctor.Check(installation, strings.Join(args, ""))
			if err != nil {
				return err
			}
			if report.HasFindings() {
				s.exit = exitStuck
			}
			return show(cmd.OutOrStdout(), output, report, printCheckUp)
		},
	}
	output.addTo(cmd)
	return cmd
}

func printCheckUp(p *page, report doctor.Report) {
	printEach(p, report.Drivers, printInstallation)
	p.unread(report.Unread)
}

func printInstallation(p *page, d *doctor.Driver) {
	p.row(d.Name)
	for _, c := range d.Sidecars {
		p.row("  "+c.Workload, c.Container, c.Sidecar, strings.Join(c.Roles, ","))
	}
	if len(d.Sidecars) == 0 {
		p.row("  No pod was recognised as its controller, so only its Leases and classes were checked.")
	}
	for _, f := range d.Findings {
		p.finding(f.Why, f.Fix)
	}
	if len(d.Findings) == 0 && len(d.Sidecars) > 0 {
		p.row("  Nothing is wrong.")
	}
	for _, note := range d.Notes {
		p.paragraph("Note:", note)
	}
}

// printEach puts an empty line between the drivers.
func printEach[T any](p *page, drivers []T, printOne func(*page, T)) {
	if len(drivers) == 0 {
		p.row("No CSI driver was found.")
	}
	for i, d := range drivers {
		if i > 0 {
			p.row()
		}
		printOne(p, d)
	}
}
