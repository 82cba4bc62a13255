package plugin

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/duration"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/adopt"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/reports"
)

// audits is the output of the command audit.
type audits struct {
	Reports []reports.Stored `json:"reports"`
}

func (s *session) auditCommand() *cobra.Command {
	var output format
	var ignore, unignore []string
	cmd := &cobra.Command{
		Use:               "audit [DRIVER]",
		Short:             "Show how the backend differs from the cluster",
		Long:              auditHelp,
		Example:           "  kubectl outrigger audit csi.example.com --ignore vol-0a1b --ignore 'other-cluster-*'",
		Args:              cobra.MaximumNArgs(1),
		ValidArgsFunction: s.completeDriver,
		RunE: func(cmd *cobra.Command, args []string) error {
			all, err := s.readAudits(cmd, strings.Join(args, ""), ignore, unignore)
			if err != nil {
				return err
			}
			s.exit = all.exitCode()
			return show(cmd.OutOrStdout(), output, all, printAudits)
		},
	}
	output.addTo(cmd)
	cmd.Flags().StringArrayVar(&ignore, "ignore", nil,
		"Mark a handle as another cluster's or as dealt with, or with a star at its end all that start so")
	cmd.Flags().StringArrayVar(&unignore, "unignore", nil, "Take such a mark away. It shows after two passes")
	return cmd
}

func (s *session) readAudits(cmd *cobra.Command, driver string, ignore, unignore []string) (all audits, _ error) {
	client, _, err := s.connect()
	if err != nil {
		return all, err
	}
	stored, err := reports.Read(cmd.Context(), client, *s.kube.Namespace, driver)
	if err != nil {
		return all, err
	}
	edits := len(ignore)+len(unignore) > 0
	if edits && slices.ContainsFunc(stored, func(r reports.Stored) bool { return r.Driver != stored[0].Driver }) {
		return all, errors.New("several drivers have a report; name the one whose handles you mean")
	}
	for _, report := range stored {
		if edits {
			if err := report.EditIgnoreList(cmd.Context(), client, ignore, unignore); err != nil {
				return all, err
			}
		}
		all.Reports = append(all.Reports, report.WithoutIgnored())
	}
	return all, nil
}

func (a audits) exitCode() int {
	some := func(holds func(findings.Section) bool) bool {
		return slices.ContainsFunc(a.Reports, func(r reports.Stored) bool { return holds(r.Volumes) || holds(r.Snapshots) })
	}
	cannotList := slices.ContainsFunc(a.Reports, func(r reports.Stored) bool { return r.Volumes.Unsupported != "" })
	switch {
	case some(hasProblem):
		return exitStuck
	case cannotList, some(func(s findings.Section) bool { return s.Failure != "" }):
		return exitFailed
	case some(func(s findings.Section) bool { return s.Undecided > 0 }):
		return exitWaiting
	}
	return exitOK
}

func hasProblem(s findings.Section) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(s.Totals)), findings.Kind.IsProblem)
}

func printAudits(p *page, all audits) { printEach(p, all.Reports, printAudit) }

func printAudit(p *page, r reports.Stored) {
	p.row(fmt.Sprintf("%s, from ConfigMap %s/%s", strings.TrimSuffix(r.Driver+" on "+r.Node, " on "), r.Namespace, r.ConfigMap))
	printSection(p, "Volumes:  ", r.Volumes)
	printSection(p, "Snapshots:", r.Snapshots)
	printTotals(p, r.Report)
	header := []string{"FINDING", "HANDLE", "SIZE", "FIRST SEEN", "DETAIL"}
	table(p, slices.Concat(r.Volumes.Findings, r.Snapshots.Findings), header, func(f findings.Finding) []string {
		return []string{string(f.Kind), f.Handle, size(f.Bytes), timestamp(f.FirstSeen), detail(f)}
	})
}

func printSection(p *page, label string, s findings.Section) {
	said := []string{s.Unsupported}
	if s.Failure != "" {
		said = append(said, "The latest pass concluded nothing.", s.Failure)
	}
	if !s.Compared.IsZero() {
		age := duration.HumanDuration(max(0, time.Since(s.Compared)))
		said = append(said, fmt.Sprintf("%d listed %s ago, %d ignored.", s.Listed, age, s.Ignored))
	}
	if s.Undecided > 0 {
		said = append(said, fmt.Sprintf("%d differences await another pass, or work that is under way.", s.Undecided))
	}
	if s.Omitted > 0 {
		said = append(said, fmt.Sprintf("The report is cut short: %d findings are only in the totals.", s.Omitted))
	}
	if text := strings.TrimSpace(strings.Join(append(said, s.Notes...), " ")); text != "" {
		p.paragraph("  "+label, text)
	}
}

func printTotals(p *page, r findings.Report) {
	meanings := map[findings.Kind]string{
		findings.MissingVolume:    "PVs whose volume the backend does not have",
		findings.MissingSnapshot:  "contents whose snapshot the backend does not have",
		findings.StrayPublication: "publications without an attachment in this cluster",
		findings.SizeDiffers:      "volumes whose size is not their PV's",
		findings.UnnamedVolume:    "volumes not named in this cluster",
		findings.UnnamedSnapshot:  "snapshots not named in this cluster",
		findings.Unlisted:         "objects whose storage the driver does not list, which proves nothing",
		findings.UnhealthyVolume:  "volumes that the driver calls unhealthy",
		findings.GivenUpVolume:    "volumes that Outrigger gave up, which may exist and hold data",
		findings.GivenUpSnapshot:  "snapshots that Outrigger gave up, which may exist",
		findings.RetainedVolume:   "volumes that Outrigger retained",
	}
	var rows [][]string
	for _, kind := range findings.Kinds() {
		for _, total := range []findings.Total{r.Volumes.Totals[kind], r.Snapshots.Totals[kind]} {
			if total.Count > 0 {
				rows = append(rows, []string{fmt.Sprint(total.Count), size(total.Bytes), meanings[kind]})
			}
		}
	}
	table(p, rows, []string{"TOTAL", "SIZE", "OF"}, func(row []string) []string { return row })
}

func size(bytes int64) string {
	if bytes <= 0 {
		return "unknown"
	}
	return resource.NewQuantity(bytes, resource.BinarySI).String()
}

func detail(f findings.Finding) string {
	var parts []string
	add := func(present bool, text string) {
		if present {
			parts = append(parts, text)
		}
	}
	add(f.Object != "", f.Object)
	add(f.Claim != "", "for "+f.Claim)
	add(f.Capacity > 0, "which says "+size(f.Capacity))
	add(f.Source != "", "of "+f.Source)
	add(len(f.NodeIDs) > 0, "published to "+strings.Join(f.NodeIDs, ", "))
	add(f.Proof != "", "("+f.Proof.Words()+")")
	add(f.Detail != "", "("+f.Detail+")")
	return strings.Join(parts, " ")
}

func (s *session) adoptCommand() *cobra.Command {
	var output format
	var req adopt.Request
	var dryRun bool
	cmd := &cobra.Command{
		Use:     "adopt HANDLE --class CLASS [--claim NAME]",
		Short:   "Make a PV for a volume that the audit has found",
		Long:    adoptHelp,
		Example: "  kubectl outrigger adopt vol-000007 --class fast",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			req.Handle = args[0]
			plan, err := s.adopt(cmd, req, dryRun)
			if err != nil {
				return err
			}
			for _, warning := range plan.Warnings {
				tell(cmd, warning)
			}
			return show(cmd.OutOrStdout(), output, plan.PV, func(p *page, pv *corev1.PersistentVolume) { printAdopted(p, pv, dryRun) })
		},
	}
	output.addTo(cmd)
	flags := cmd.Flags()
	flags.StringVar(&req.Class, "class", "", "A StorageClass of the driver, for the PV's file system, mount options and Secrets")
	flags.StringVar(&req.Claim, "claim", "", "The claim, in the namespace of -n, that the PV is reserved for")
	flags.StringVar((*string)(&req.AccessMode), "access-mode", string(corev1.ReadWriteOnce), "The PV's access mode, unless that claim exists")
	flags.BoolVar(&req.Block, "block", false, "The volume is a raw block device, which a mount could format")
	flags.Func("size", "The volume's size, if the driver does not tell", func(value string) (err error) {
		req.Size, err = resource.ParseQuantity(value)
		return err
	})
	flags.StringVar(&req.AuditNamespace, "audit-namespace", "", "Outrigger's namespace, if more than one has a report of the driver")
	flags.BoolVar(&req.IsDistinct, "distinct", false, "You have seen in the backend that no PV uses the volume under another handle")
	flags.BoolVar(&dryRun, "dry-run", false, "Check the PV, and do not create it")
	return cmd
}

func (s *session) adopt(cmd *cobra.Command, req adopt.Request, dryRun bool) (adopt.Plan, error) {
	switch {
	case req.Class == "":
		return adopt.Plan{}, errors.New("name a StorageClass of the volume's driver with --class")
	case req.Handle == "":
		return adopt.Plan{}, errors.New("the handle is empty; `kubectl outrigger audit` shows the handles")
	case req.Claim != "" && len(validation.IsDNS1123Subdomain(req.Claim)) > 0:
		return adopt.Plan{}, fmt.Errorf("--claim is %q, which is no claim's name; give its namespace with -n", req.Claim)
	}
	client, namespace, err := s.connect()
	if err != nil {
		return adopt.Plan{}, err
	}
	req.Namespace = namespace
	plan, err := adopt.Prepare(cmd.Context(), client, req)
	if err != nil {
		return plan, err
	}
	var options metav1.CreateOptions
	if dryRun {
		options.DryRun = []string{metav1.DryRunAll}
	}
	_, err = client.CoreV1().PersistentVolumes().Create(cmd.Context(), plan.PV, options)
	return plan, err
}

func printAdopted(p *page, pv *corev1.PersistentVolume, dryRun bool) {
	is, ref := "is", pv.Spec.ClaimRef
	if dryRun {
		is = "would be"
	}
	p.row(fmt.Sprintf("pv/%s %s created for %s, with %s and policy Retain.",
		pv.Name, is, pv.Spec.CSI.VolumeHandle, pv.Spec.Capacity.Storage()))
	if ref.UID == "" {
		p.row(fmt.Sprintf("It binds to pvc/%s in %s, if that asks for no more than this size and mode.", ref.Name, ref.Namespace))
		return
	}
	p.row(fmt.Sprintf("To give it a claim: kubectl outrigger restore %s --as NAME -n NAMESPACE", pv.Name))
}
