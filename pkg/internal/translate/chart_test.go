package translate

import (
	"os"
	"regexp"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/yaml"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestTheParserAgreesWithTheTableThatTheChartIsTestedAgainst(t *testing.T) {
	text, err := os.ReadFile("../../../test/chart/testdata/class-keys.yaml")
	if err != nil {
		t.Fatal(err)
	}
	var table map[string]map[string][]string
	if err := yaml.Unmarshal(text, &table); err != nil {
		t.Fatal(err)
	}
	for key, verdicts := range table {
		for verdict, values := range verdicts {
			for _, value := range values {
				_, err := ParsePolicy(&storagev1.StorageClass{Parameters: map[string]string{key: value}})
				if (err == nil) != (verdict == "good") {
					t.Errorf("%s: %q is listed as %s, but the error is %v", key, value, verdict, err)
				}
			}
		}
	}

	// The chart refuses a key that it does not know.
	names, err := os.ReadFile("../../wellknown/wellknown.go")
	if err != nil {
		t.Fatal(err)
	}
	keys := regexp.MustCompile(`\tClass\w+ += Prefix \+ "(.+)"`).FindAllStringSubmatch(string(names), -1)
	if len(keys) == 0 {
		t.Fatal("found no class key in package wellknown")
	}
	for _, key := range keys {
		if !strings.Contains(string(text), wellknown.Prefix+key[1]+":") {
			t.Errorf("the table lacks %s; add it there and to the chart's check", key[1])
		}
	}
}
