package stalls_test

import (
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// followedElsewhere has, for each hint of a function that has no row here and none among the waits, the test that follows it.
func followedElsewhere() map[string][]string {
	const (
		inputs, waits     = "TestMendingAnyInputRetriesAtOnce", "TestEveryWaitHasAMessageAnEndAndAWayOut"
		fullJournal       = "TestAFullJournalMakesClaimsWaitAndSaySo"
		refusedJournal    = "TestDeletionsGoOnWhileAQuotaRefusesTheJournal"
		unreadableJournal = "TestAJournalDamagedUnderARunningSidecarIsKeptUntilSomeoneDeletesIt"
	)
	return map[string][]string{
		"attach.checkNodeOfCopy":                {"TestACopiedAttachmentLeavesTheOriginalAttached"},
		"attach.presentNodeID":                  {inputs},
		"attach.publisher.awaitTurn":            {waits},
		"attach.publisher.explain":              {"TestAFailedPublishNamesTheNodeThatStillHasTheVolume"},
		"attach.readVolume":                     {inputs},
		"call.Caller.Prepare":                   {"TestAMissingPrerequisiteIsNamedAndItsArrivalRetriesAtOnce"},
		"call.Late.Await":                       {waits},
		"capacity.Controller.findOwner":         {"TestCapacityIsOwnedAtTheGivenLevel"},
		"datasource.Resolver.checkGrant":        {"TestASourceInAnotherNamespaceNeedsAMatchingReferenceGrant"},
		"datasource.Resolver.checkMode":         {"TestASnapshotThatDoesNotFitIsRefused"},
		"datasource.unreadableSource":           {"TestACloneWaitsForItsSourceAndReleasesItUnchanged"},
		"mutable.explain":                       {"TestALabelThatGoesSendsTheDefaultOrSaysSo"},
		"orphan.explainRetry":                   {"TestADismissedRecordIsGivenUpAtOnceAndByName"},
		"plan.Planner.place":                    {"TestZonesThatCannotBeUsedAreAWarningUntilANodeAppears"},
		"plan.Planner.readAttributes":           {inputs},
		"provision.nodeSelector.awaitTaker":     {"TestOnNodesACopyWaitsAloudForTheSidecarOfItsSource"},
		"reclaim.deleter.prepare":               {inputs},
		"reclaim.deleter.send":                  {waits},
		"reclaim.target.waitFor":                {waits},
		"records.explainJournal":                {fullJournal, unreadableJournal, refusedJournal},
		"recycle.recycler.explain":              {"TestRecyclingRefusesWithTheReasonUntilItIsGone"},
		"resize.expander.fail":                  {"TestARefusedSecondSizeDoesNotStrandTheFirst"},
		"resize.expander.pauseAfterNodeRefusal": {"TestANodeThatCannotExpandGetsAPauseUnlessTheRequestChanges"},
		"resize.modifier.readClass":             {inputs},
		"resize.offline.explain":                {waits, waits},
		"snapshot.checker.awaitRestores":        {waits},
		"snapshot.classMistake":                 {"TestAMistakeIsNamedOnTheSnapshotAndItsCorrectionIsNoticed"},
		"snapshot.creator.explainReplay":        {"TestASnapshotThatMayBeListedOrStillBeMadeIsNotTakenForAbsent"},
		"snapshot.creator.giveUpInTime":         {"TestASnapshotThatCannotBeFoundIsGivenUpByName"},
		"snapshot.periodWith":                   {"TestAMistypedPeriodKeepsTheSnapshot"},
		"snapshot.trash.awaitDeadline":          {"TestAContentThatCannotBeCopiedIsHeldAndSaysSo"},
		"snapshot.trash.hold":                   {"TestAContentThatCannotBeCopiedIsHeldAndSaysSo"},
		"trash.Tally.Admit":                     {"TestANamespacePastItsTrashLimitWaitsAndNothingIsDeletedEarly"},
		"turn.create.holdsUp":                   {waits, waits},
		"turn.deletion.holdsUp":                 {waits, waits, waits},
		"volume.Creator.createInSlot":           {"TestACloneThatIsRefusedWithNotFoundIsNamedInItsWarning"},
		"volume.RefusePV":                       {"TestAVolumeWhosePVIsRefusedIsExplainedKeptAndFoundAfterACrash"},
	}
}

// unfollowed says, for one hint of a function, why no test follows it.
func unfollowed() map[string]string {
	const onlyReports = "it only asks for a report to the driver's maintainers"
	return map[string]string{
		"attach.resolve":                   "the API server refuses such an attachment",
		"attach.readVolume":                "it needs a sidecar on each node, and an attachment that Kubernetes would not make",
		"datasource.Resolver.cloneHandle":  lagging,
		"mutable.cannotApply":              "it only asks for a look at the driver's log",
		"provision.explainDiscard":         onlyReports,
		"snapshot.trash.finishCopy":        "it asks for nothing",
		"reclaim.keeper.explainSuperseded": "its command is the one that test/advice pastes for leaveSuperseded",
		"provision.explainKept":            onlyReports,
		"provision.pass.follow":            onlyReports,
	}
}

// hintsInSource counts the hints that each function gives.
func hintsInSource(t *testing.T) map[string]int {
	gives, counts := regexp.MustCompile(`WithHint\(|\.Hint = `), map[string]int{}
	for name, text := range functions(t) {
		n := len(gives.FindAllString(text, -1))
		if strings.HasPrefix(name, "datasource.") {
			n += strings.Count(text, " refuse(")
		}
		if passesOn := strings.HasPrefix(name, "queue.") || name == "datasource.refuse"; n > 0 && !passesOn {
			counts[name] = n
		}
	}
	return counts
}

func TestEveryHintIsFollowedByATest(t *testing.T) {
	given, rows, tests := hintsInSource(t), map[string]int{}, scenarios(t)
	for _, h := range hints() {
		rows[h.site]++
	}
	for site := range unfollowed() {
		rows[site]++
	}
	for site, names := range followedElsewhere() {
		rows[site] += len(names)
		for _, name := range names {
			if !strings.Contains(tests, "func "+name+"(") {
				t.Errorf("%s: there is no %s", site, name)
			}
		}
	}
	for site := range rows {
		if given[site] == 0 {
			t.Errorf("%s has a row, and gives no hint", site)
		}
	}
	for _, w := range waits() {
		rows[w.site]++
	}
	for _, site := range slices.Sorted(maps.Keys(given)) {
		if given[site] > rows[site] {
			t.Errorf("%s gives %d hints, and has %d rows", site, given[site], rows[site])
		}
	}
}

// scenarios returns the text of all tests under test.
func scenarios(t *testing.T) string {
	paths, err := filepath.Glob("../*/*_test.go")
	if err != nil {
		t.Fatal(err)
	}
	var all strings.Builder
	for _, path := range paths {
		text, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		all.Write(text)
	}
	return all.String()
}

// A message goes on after its command, if only with a full stop, so a reader must see where the command ends.
func TestACommandInAMessageStandsInBackquotes(t *testing.T) {
	bare := regexp.MustCompile(`(?m)^[^/\n]*"([^"\n]* )?kubectl .*`)
	for name, text := range functions(t) {
		if line := bare.FindString(text); line != "" {
			t.Errorf("%s: %s", name, strings.TrimSpace(line))
		}
	}
}
