package app

import (
	"strings"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

func TestAStandInIgnoresOnlyTheNewerFlagsAndGatesThatAreSafe(t *testing.T) {
	for line, isIgnored := range map[string]bool{
		"--cloning-timeout=1m":                     true,
		"--retention-interval=72h":                 false,
		"--shard-index=0":                          false,
		"--ranking-timeout 1m":                     true,
		"-sweeper_threads=3":                       true,
		"--tracing-enabled":                        true,
		"--enable-ranking=false":                   true,
		"--feature-gates=VolumeRanking=true":       true,
		"--feature-gates=DeletionProtection=false": true,
		"--feature-gates=DeletionProtection=true":  false,
		"--feature-gates=Topolgy=false":            false,
		"--enable-ranking":                         false,
		"--claim-selector=team=a":                  false,
		"--delete-volumes=false":                   false,
		"--resze-timeout=1m":                       false,
	} {
		args := append(strings.Fields(line), "--timeout=7s")
		name := strings.TrimLeft(strings.Split(strings.TrimPrefix(args[0], "--feature-gates="), "=")[0], "-")
		o, err := parseOptions(roles.All(), "csi-provisioner", args)
		switch {
		case !isIgnored && (err == nil || !strings.Contains(err.Error(), name)):
			t.Errorf("%s: got %v, want a refusal by name", line, err)
		case isIgnored && (err != nil || !strings.Contains(strings.Join(o.flags.Warnings(), ""), name)):
			t.Errorf("%s: got %v and the warnings %q", line, err, o.flags.Warnings())
		case isIgnored && tuningOf(o, "provisioner").Timeout != 7*time.Second:
			t.Errorf("%s: the flag after it was lost", line)
		}
		if _, err := parseOptions(roles.All(), "outrigger", args); err == nil {
			t.Errorf("%s: Outrigger under its own name took it", line)
		}
	}
}
