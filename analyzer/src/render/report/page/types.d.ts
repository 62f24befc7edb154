// The JSON that the page reads. Names follow the Rust values, of which only the used fields are here.

type Maybe = number | null;
type Axis = "seq" | "time";

interface Finding {
  topic: string;
  text: string;
  line: string | null;
  is_alarm: boolean;
  run: Maybe;
}

interface Index {
  title: string;
  version: string;
  is_served: boolean;
  runs: Run[];
  first_pool: number;
  omitted_runs: number;
  overview: Finding | null;
  unseen: Finding[];
  growth: Finding[];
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
  revision: number;
  problem: string | null;
  is_failure: boolean;
  is_outlier: boolean;
  is_growing: boolean;
  has_unseen: boolean;
  pools: string[];
  main_pool: number;
  peak_allocated_bytes: Maybe;
  peak_active_bytes: Maybe;
  peak_reserved_bytes: Maybe;
  peak_rss_bytes: Maybe;
  lost_events: Maybe;
  command: string;
}

interface View extends Zoom {
  findings: Finding[];
  sections: PlainSection[];
  command: string;
  why_text: string | null;
  trend_figures: string | null;
  summary: Summary;
  pool: string | null;
  stacked: Stacked | null;
  moments: MomentView[];
  resident: { chart: ResidentChart; peak: ResidentMoment; end: ResidentMoment } | null;
  pool_leads: boolean;
  replay: Comparison | null;
  trend: Trend | null;
  trend_calls: Calls | null;
  churn: Churn[];
  omissions: string[];
}

interface PlainSection {
  id: string;
  link: string;
  title: string;
  parts: (
    | { kind: "text" | "note" | "paste"; text: string }
    | PlainTable
    | PlainChart
    | PlainLines
  )[];
}
interface PlainChart {
  kind: "stacked";
  title: string;
  axis: Axis;
  xs: number[];
  bands: [string, number[]][];
}
interface PlainLines {
  kind: "lines";
  title: string;
  lines: Line[];
}
interface PlainTable {
  kind: "table";
  id: string;
  title: string;
  columns: [string, "bytes" | "count" | "share" | "word" | "long"][];
  rows: (string | number | null)[][];
}

interface ResidentChart {
  timeline: Timeline;
  x: number[];
  is_estimate: boolean[];
  bands: { part: string; bytes: number[] }[];
  rss: Line | null;
  limit: Line | null;
  peak: [number, number];
  landmarks: Landmarks;
}
interface ResidentMoment {
  calls: Calls;
  nearness: string;
  top: {
    at: { description: string };
    time_us: number;
    rss_bytes: number;
    estimated_bytes: number;
    sites: (Site & { parts: string[]; untouched_bytes: number })[];
    other_sites: number;
    other_bytes: number;
    remarks: string[];
  };
}

interface Summary {
  path: string;
  status: string;
  oom_killed: boolean;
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
  later: Chart[];
  events: Events[];
  lines: LineChart | null;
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
  points: number;
  lines: Line[];
  omitted_series: number;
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
  /** The page adds this to a chart that it has joined from several. */
  parts?: Chart[];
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
  other_bytes: number[] | null;
  estimated: boolean;
}
interface Site {
  name: string;
  bytes: number;
  blocks: number;
  error_bytes: Maybe;
  stacks: number;
}

/** The numbers are indexes into `frames`, each of which is a short and a full name. */
interface Calls {
  frames: [string, string][];
  rows: { paths: Path[]; other_paths: number; frames: number[] }[];
}
interface Path {
  amount: number;
  stacks: number;
  calls: number[];
  own: Maybe;
  frames: number[];
  truncated: boolean;
}

interface MomentView extends Holders {
  at: string;
  name: string;
  time_us: Maybe;
  is_failure: boolean;
  blocks: Blocks;
  pin_sites: string[][];
  map: OwnedMap | null;
}

interface Holders {
  calls: Calls | null;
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
  pins: Pin[] | null;
}

interface Pin {
  address: number;
  idle_bytes: number;
  live_bytes: number;
  live_blocks: number;
  blocks: BlockRow[];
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

interface Churn {
  sort: "allocations" | "temporary";
  total: number;
  estimated: boolean;
  is_partial: boolean;
  rows: ChurnRow[];
  other_rows: number;
  calls: Calls;
  flame: Holders["flame"];
}
interface ChurnRow {
  name: string;
  allocations: number;
  temporary: Maybe;
  allocations_error: Maybe;
  temporary_error: Maybe;
  replaced: number;
  allocated_bytes: number;
  never_freed: number;
  lifetimes: { up_to_us?: number; up_to_events?: number; blocks: number }[];
}

interface SiteTrend extends Site {
  course: string;
  held_bytes: number;
}
interface Trend {
  verdict: string;
  reason: string;
  rows: SiteTrend[];
  advice: string[];
  remarks: string[];
  series: {
    name: string;
    point: string;
    system: string | null;
    rows: { label: string; peak_bytes: number; reserved_bytes: Maybe; system_bytes: Maybe }[];
  };
}
