package plugin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/restore"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// restoresAtOnce lets claims be restored while others wait for their pods to stop.
const restoresAtOnce = 32

type restoreOptions struct {
	*session
	output                    format
	name                      string
	timeout                   time.Duration
	all, replace, yes, dryRun bool
	cancel                    bool
}

func (s *session) restoreCommand() *cobra.Command {
	o := &restoreOptions{session: s}
	cmd := &cobra.Command{
		Use:   "restore (pvc/NAME | PV | volumesnapshot/NAME | --all)",
		Short: "Bring back a deleted claim, PV or VolumeSnapshot",
		Long:  restoreHelp,
		Example: `  kubectl outrigger restore pvc/data -n shop
  kubectl outrigger restore pvc/data-db-0 -n shop --replace
  kubectl outrigger restore volumesnapshot/monday -n shop
  kubectl outrigger restore --all -n shop --dry-run
  kubectl outrigger restore pvc-0b7e1c52-93f4-4a41-b0a3-6f1d2c8e9a77 --as data-restored`,
		ValidArgsFunction: s.completeTrash,
		RunE:              o.runWithSnapshots,
	}
	o.output.addTo(cmd)
	// This hides kubectl's --as, which gets another name.
	cmd.Flags().StringVar(&o.name, "as", "", "Name of the new claim or VolumeSnapshot (default: the old one's)")
	cmd.Flags().StringVar(s.kube.Impersonate, "impersonate", "", "User to act as: kubectl's --as")
	cmd.Flags().DurationVar(&o.timeout, "timeout", time.Minute, "How long to wait for each claim to be bound, or snapshot to be ready")
	cmd.Flags().BoolVar(&o.all, "all", false, "Restore every claim and snapshot that the namespace has in the trash")
	cmd.Flags().BoolVar(&o.replace, "replace", false, "Delete a claim that has taken the name, and keep its volume")
	cmd.Flags().BoolVar(&o.cancel, "cancel", false, "Undo a restore that was interrupted")
	cmd.Flags().BoolVarP(&o.yes, "yes", "y", false, "Do not ask before --replace deletes a claim")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "Say what would be done, and change nothing")
	return cmd
}

func (o *restoreOptions) run(cmd *cobra.Command, args []string) error {
	plans, skipped := o.plan(cmd, args)
	plans, refused := restore.Check(cmd.Context(), plans, o.dryRun)
	skipped = errors.Join(skipped, refused)
	if len(plans) == 0 && skipped != nil {
		return skipped
	}
	if err := o.askToReplace(cmd, plans); err != nil {
		return errors.Join(skipped, err)
	}
	results, failed := o.carryOut(cmd.Context(), plans)
	var err error
	switch {
	case o.all:
		err = show(cmd.OutOrStdout(), o.output, results, o.printAll)
	case failed == nil:
		err = show(cmd.OutOrStdout(), o.output, results[0], o.print)
	}
	return errors.Join(skipped, failed, err)
}

// plan can return plans beside an error about other claims.
func (o *restoreOptions) plan(cmd *cobra.Command, args []string) ([]*restore.Plan, error) {
	target, err := volumeOrClaim(args)
	switch {
	case o.all && (len(args) > 0 || o.name != ""):
		return nil, errors.New("--all takes neither a name nor --as")
	case !o.all && err != nil:
		return nil, err
	case cmd.Flags().Changed("as") && len(validation.IsDNS1123Subdomain(o.name)) > 0:
		return nil, fmt.Errorf("--as names the new claim here, and %q is no claim's name; to act as another user, use --impersonate", o.name)
	}
	client, namespace, err := o.connect()
	if err != nil {
		return nil, err
	}
	ctx, cluster := cmd.Context(), &restore.Cluster{Client: client, OwnerExists: o.ownerExists}
	if o.all {
		return cluster.PlanNamespace(ctx, namespace, restore.Request{Replace: o.replace, Cancel: o.cancel})
	}
	req := restore.Request{Volume: target.Name, Namespace: *o.kube.Namespace, Name: o.name, Replace: o.replace, Cancel: o.cancel}
	if target.Kind == diagnose.Claims {
		req.Namespace, req.Name = namespace, cmp.Or(o.name, target.Name)
		if req.Volume, err = cluster.VolumeOf(ctx, namespace, target.Name, req); err != nil {
			return nil, err
		}
	}
	plan, err := cluster.Plan(ctx, req)
	if err != nil {
		return nil, err
	}
	return []*restore.Plan{plan}, nil
}

func (o *restoreOptions) askToReplace(cmd *cobra.Command, plans []*restore.Plan) error {
	replacing := slices.DeleteFunc(slices.Clone(plans), func(p *restore.Plan) bool { return p.Replaces == nil })
	for _, p := range replacing {
		tellOfReplacement(cmd, p)
	}
	if len(replacing) == 0 || o.yes || o.dryRun {
		return nil
	}
	saved, failed := restore.Save(cmd.Context(), plans)
	for _, note := range saved {
		tell(cmd, note)
	}
	if failed != nil {
		tell(cmd, failed.Error())
	}
	err := confirm(cmd, "Go on?")
	if err != nil && len(saved) > 0 {
		return errors.New("no claim was deleted or made; answer y, or pass --yes")
	}
	return err
}

func tellOfReplacement(cmd *cobra.Command, p *restore.Plan) {
	fate := "It has no volume yet."
	if p.Replaces.Volume != "" {
		fate = fmt.Sprintf("Its volume pv/%s is kept, with policy Retain and no deadline.", p.Replaces.Volume)
	}
	tell(cmd, fmt.Sprintf("pvc/%s in %s exists, and is to be deleted. %s", p.Claim, p.Namespace, fate))
	if p.Replaces.SameStorage {
		tell(cmd, fmt.Sprintf("It has the storage of pv/%s already, so the swap brings back no earlier data.", p.Volume))
	}
	for _, rival := range p.Undoes {
		tell(cmd, fmt.Sprintf("The unfinished restore of pv/%s for that name is to be cancelled.", rival))
	}
	if pods := p.Replaces.Pods; len(pods) > 0 {
		tell(cmd, "It goes only when its pods have stopped. Scale their controller down first, or run this while the restore waits:")
		tell(cmd, fmt.Sprintf("  kubectl delete pod -n %s %s", p.Namespace, strings.Join(pods, " ")))
	}
}

// carryOut makes every volume safe before it waits for any pod.
func (o *restoreOptions) carryOut(ctx context.Context, plans []*restore.Plan) ([]restore.Result, error) {
	failures := make([]error, len(plans))
	forEach := func(step func(*restore.Plan, context.Context) error) {
		var group errgroup.Group
		group.SetLimit(restoresAtOnce)
		for i, plan := range plans {
			group.Go(func() error {
				ctx, cancel := context.WithTimeout(ctx, o.timeout)
				defer cancel()
				if failures[i] == nil {
					failures[i] = step(plan, ctx)
				}
				return nil
			})
		}
		_ = group.Wait() // failures has the errors
	}
	if !o.dryRun {
		forEach((*restore.Plan).Reserve)
		forEach((*restore.Plan).Run)
	}
	results := []restore.Result{}
	for i, plan := range plans {
		if failures[i] == nil {
			results = append(results, plan.Result)
		}
	}
	return results, errors.Join(failures...)
}

func (o *restoreOptions) printAll(p *page, results []restore.Result) {
	if len(results) == 0 {
		p.row("No claim was restored.")
	}
	for _, r := range results {
		o.print(p, r)
	}
}

func (o *restoreOptions) print(p *page, r restore.Result) {
	is := "is"
	if o.dryRun {
		is = "would be"
	}
	switch {
	case r.Cancelled:
		p.row(fmt.Sprintf("The restore of pv/%s as pvc/%s in %s %s cancelled.", r.Volume, r.Claim, r.Namespace, is))
	case r.MayBeGone:
		p.row(fmt.Sprintf("pvc/%s in %s %s bound to pv/%s, but the volume may be gone.", r.Claim, r.Namespace, is, r.Volume))
		p.row("  Its deletion was due, and the driver may have carried it out. Check the data before you rely on it.")
	case r.Rescued:
		p.row(fmt.Sprintf("pv/%s %s restored and bound to pvc/%s in %s, whose pods can go on running.", r.Volume, is, r.Claim, r.Namespace))
		p.row("  Kubernetes may report the claim as lost for a moment. The data is not touched.")
	case len(r.SharesWith) == 0:
		p.row(fmt.Sprintf("pvc/%s in %s %s restored and bound to pv/%s.", r.Claim, r.Namespace, is, r.Volume))
	default:
		p.row(fmt.Sprintf("pvc/%s in %s %s bound to pv/%s, with the data as it is now.", r.Claim, r.Namespace, is, r.Volume))
		p.row(fmt.Sprintf("  It shares its storage with %s, so its old data could not be kept apart from what was changed there.",
			diagnose.ListVolumes(r.SharesWith)))
	}
	if r.Replaces != nil && r.Replaces.Volume != "" {
		p.row(fmt.Sprintf("  The volume of the claim that it replaces %s kept as pv/%s.", is, r.Replaces.Volume))
	}
	if r.Retained == wellknown.RetainedMaybeShared {
		p.row("  Its policy stays Retain, because deleting it could erase another volume's data.")
	} else if r.Retained != "" {
		p.row("  Its policy stays Retain.")
	}
	for _, rival := range r.Undoes {
		p.row(fmt.Sprintf("  The unfinished restore of pv/%s for that name %s cancelled.", rival, is))
	}
	for _, note := range r.Notes {
		p.row("  " + note)
	}
}

// ownerExists reports false for an owner that cannot be read.
func (s *session) ownerExists(ctx context.Context, namespace string, owner metav1.OwnerReference) bool {
	mapper, mapperErr := s.kube.ToRESTMapper()
	cluster, err := s.survey()
	return mapperErr == nil && err == nil && cluster.OwnerExists(ctx, mapper, namespace, owner)
}
