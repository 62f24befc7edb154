// The JSON that the page reads. Names follow the Rust values, of which only the used fields are here.

type Maybe = number | null;
type Axis = "seq" | "time";

interface Finding {
  topic: string;
  text: string;
  line: string | null;
  is_alarm: boolean;
}

interface Index {
  title: string;
  version: string;
  is_served: boolean;
  runs: Run[];
  first_pool: number;
  omitted_runs: number;
  overview: Finding | null;
  outliers: Finding | null;
}

interface Run {
  number: number;
  name: string;
  rank: Maybe;
  labels: [string, string][];
  status: string;
  error_type: string | null;
  failed_phase: string | null;
  is_outlier: boolean;
  pools: string[];
  main_pool: number;
  peak_allocated_bytes: Maybe;
  peak_active_bytes: Maybe;
  peak_reserved_bytes: Maybe;
  lost_events: Maybe;
  command: string;
}

interface View extends Zoom {
  findings: Finding[];
  command: string;
  why_text: string | null;
  trend_figures: string | null;
  summary: Summary;
  pool: string | null;
  lines: LineChart | null;
  stacked: Stacked | null;
  moments: MomentView[];
  replay: Comparison | null;
  trend: Trend | null;
  omissions: string[];
}

interface Summary {
  path: string;
  status: string;
  events: Maybe;
  duration_us: Maybe;
  host: string | null;
  pid: Maybe;
  rank: Maybe;
  source: string | null;
  start_unix_us: Maybe;
  working_directory: string | null;
  labels: Record<string, string>;
  versions: Record<string, string>;
  environment: Record<string, string>;
  pools: PoolReport[];
}

interface PoolReport {
  name: string;
  allocations: number;
  frees: number;
  ooms: number;
  peak_allocated_bytes: Maybe;
  peak_reserved_bytes: Maybe;
  final_allocated_bytes: Maybe;
  phases: Phase[];
}

interface Phase {
  path: string;
  entered: number;
  allocations: number;
  peak_allocated_bytes: Maybe;
  peak_reserved_bytes: Maybe;
  incomplete: boolean;
}

interface Zoom {
  charts: Chart[];
  events: Events[];
}
interface Timeline {
  axis: Axis;
  from: number;
  to: number;
  columns: number;
}
interface Level {
  least_bytes: number;
  most_bytes: number;
  last_bytes: number;
}
interface Ids {
  start: number;
  end: number;
}
interface Line {
  name: string;
  is_limit: boolean;
  points: [number, number][];
}
interface LineChart {
  timeline: Timeline;
  lines: Line[];
  landmarks: Landmarks;
}
interface Density {
  least_bytes: number;
  most_bytes: number;
  rows: number;
  counts: number[];
}

interface Chart {
  timeline: Timeline;
  requests: { dots?: [number, number][]; density?: Density };
  request_range_bytes: [number, number] | null;
  has_request_sizes: boolean;
  opening: { allocated_bytes: number; reserved_bytes: Maybe } | null;
  slices: { seqs: Ids; x: [number, number]; allocated: Level; reserved: Level | null }[];
  peak: { x: number; bytes: number } | null;
  failures: { x: number; request_bytes: Maybe }[];
  landmarks: Landmarks;
  samples: Line[];
  capacity_bytes: Maybe;
}

interface Landmarks {
  bands: { from: number; to: number; name: string; step: Maybe; depth: number }[];
  marks: [number, string][];
  holes: { from: number; to: number; events: Maybe }[];
  detail_begins: Maybe;
}

/** `seq`, `time_us` and the totals are differences from the last known value. */
interface Events {
  seqs: Ids;
  seq: Maybe[];
  time_us: Maybe[];
  kind: string[];
  size_bytes: number[];
  allocated_bytes: Maybe[];
  reserved_bytes: Maybe[];
  site: Maybe[];
  sites: string[];
}

interface Stacked {
  seq: number[];
  time_us: Maybe[];
  sites: [string, number[]][];
  estimated: boolean;
}
interface Frame {
  function: string | null;
  file: string | null;
  line: Maybe;
  module?: string;
  offset?: number;
}
interface Site {
  name: string;
  bytes: number;
  blocks: number;
  error_bytes: Maybe;
  frames: Frame[];
}

interface MomentView {
  name: string;
  is_failure: boolean;
  blocks: Blocks;
  map: OwnedMap | null;
  flame: { calls: [number, string, number][] } | null;
  top: {
    by: string;
    estimated: boolean;
    allocated_bytes: number;
    unlisted_bytes: number;
    sites: Site[];
    other_sites: number;
    other_bytes: number;
    remarks: string[];
  };
}

interface Blocks {
  at: { next_seq: number; description: string };
  allocated_bytes: number;
  pending_bytes: number;
  reserved_bytes: Maybe;
  free_bytes: Maybe;
  largest_free_bytes: Maybe;
  free_is_estimated: boolean;
  idle_share: Maybe;
  fragmentation: Maybe;
  failed_request_bytes: Maybe;
  parts: Part[];
  distribution: SizeRange[];
  free_blocks: BlockRow[] | null;
  remarks: string[];
  pins: { address: number; idle_bytes: number; live_bytes: number; blocks: BlockRow[] }[] | null;
}

interface Part {
  name: string;
  segments: Maybe;
  used_blocks: number;
  free_blocks: Maybe;
  total_bytes: Maybe;
  used_bytes: number;
  free_bytes: Maybe;
  largest_used_bytes: number;
  largest_free_bytes: Maybe;
}

interface SizeRange {
  from_bytes: number;
  to_bytes: Maybe;
  used_blocks: number;
  used_bytes: number;
  free_blocks: Maybe;
  free_bytes: Maybe;
}

interface BlockRow {
  address: number;
  size_bytes: number;
  site: Frame | null;
  segment_bytes: Maybe;
  part: number;
}
interface Cell {
  size_bytes: number;
  state: "used" | "pending" | "free";
  site: Maybe;
  blocks: number;
  free_bytes: number;
}

interface OwnedMap {
  has_segments: boolean;
  sites: string[];
  omitted_bars: number;
  sections: { name: string; bars: { address: number; cells: Cell[] }[] }[];
}

interface Trial {
  conf: string;
  fits: boolean;
  peak_reserved_bytes: number;
  smallest_capacity_bytes: Maybe;
  driver_calls: number;
  cache_flushes: number;
  relaid: boolean;
  is_recorded: boolean;
}

interface Comparison {
  fidelity: { allocations: number; matched: number; trust: string; caveats: string[] };
  capacity_bytes: Maybe;
  peak_demand_bytes: number;
  recorded_failures: number;
  baseline: Trial;
  relaid_baseline: Trial | null;
  results: Trial[];
}

interface Trend {
  verdict: string;
  reason: string;
  sites: Site[];
  advice: string[];
  remarks: string[];
  series: {
    name: string;
    point: string;
    system: string | null;
    rows: { label: string; peak_bytes: number; reserved_bytes: Maybe; system_bytes: Maybe }[];
  };
}
