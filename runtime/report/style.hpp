#pragma once

#include <string_view>

namespace starling::reporting {

/// A class that stands for a colour sets --c, which marks and legends alike then use.
inline constexpr std::string_view page_style = R"(
:root { color-scheme: light dark; --page: #fff; --ink: #1c2330; --soft: #5d6879; --rule: #e1e5eb }
@media (prefers-color-scheme: dark) {
  :root { --page: #14181f; --ink: #e4e8ee; --soft: #9aa5b5; --rule: #2e3642 }
}
body { max-width: 1120px; margin: auto; padding: 20px; background: var(--page); color: var(--ink);
  font: 14px/1.45 system-ui, "Liberation Sans", sans-serif; overflow-wrap: anywhere }
h1 { font-size: 22px; margin: 0 0 10px } h2 { font-size: 17px; margin: 22px 0 8px }
section { border-top: 1px solid var(--rule); margin-top: 18px } section h2 { margin-top: 14px }
.table { overflow-x: auto } .remark { color: var(--soft); margin: 6px 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: 4px 10px; border-bottom: 1px solid var(--rule); text-align: right;
  white-space: nowrap }
th { color: var(--soft); font-weight: 500 } tr > :first-child { text-align: left; padding-left: 0 }
summary { cursor: pointer }
.error { border-left: 3px solid #dc4444; padding-left: 10px }
.charts, .details { display: grid; gap: 10px 20px; align-items: start }
.charts { grid-template-columns: repeat(auto-fill, minmax(min(300px, 100%), 1fr)) }
.details { grid-template-columns: minmax(0, 1fr) }
@media (min-width: 860px) { .details { grid-template-columns: minmax(0, 2fr) minmax(0, 1fr) } }
figure { margin: 0; max-width: 480px } figcaption { font-weight: 600; font-size: 13px }
.chart, .timeline > svg { display: block; overflow: visible }
.timeline { padding: 0 20px 0 84px }
text { font-size: 11px; fill: var(--soft) } .x, .name { text-anchor: middle } .y { text-anchor: end }
.grid { stroke: var(--rule) } .lane > text { fill: var(--ink) }
.fault text { fill: #fff; font-size: 10px } .hindrance text { fill: var(--ink) }
rect, circle { fill: var(--c) }
polyline { fill: none; stroke: var(--c); stroke-width: 1.6; stroke-linejoin: round }
.dash1 polyline { stroke-dasharray: 6 3 } .dash2 polyline { stroke-dasharray: 2 2 }
.lane circle { stroke: var(--page) }
.legend { display: flex; flex-wrap: wrap; gap: 2px 16px; margin: 6px 0 12px; font-size: 12px }
span::before { content: ""; display: inline-block; width: 16px; margin-right: 6px;
  vertical-align: middle; border-top: 4px solid var(--c) }
span.dash1::before { border-top-style: dashed } span.dash2::before { border-top-style: dotted }
span.took_over::before, span.other::before { width: 0; border: 5px solid var(--c);
  border-radius: 50% }
span.other::before { border-width: 3px }
.hue0 { --c: #2f7de1 } .hue1 { --c: #e8801a } .hue2 { --c: #16a085 } .hue3 { --c: #d6488f }
.hue4 { --c: #8e6ae0 } .hue5 { --c: #a39a14 } .hue6 { --c: #27b0d4 } .hue7 { --c: #a8705a }
.live { --c: #7cc79b } .paused { --c: #efb93c } .lost { --c: #dc4444 } .left { --c: #a3abb8 }
.outage { --c: #7a4fd0 } .hindrance { --c: #7f93b555 } .attack { --c: #c0307c }
.took_over { --c: var(--ink) } .other { --c: var(--soft) }
)";

} // namespace starling::reporting
