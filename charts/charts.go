// Package charts lends the plugin the files that it shares with the chart.
package charts

import _ "embed"

// Alerts is the chart's list of alerts.
//
//go:embed outrigger/files/alerts.yaml
var Alerts string

// Metadata is the chart's Chart.yaml.
//
//go:embed outrigger/Chart.yaml
var Metadata string
