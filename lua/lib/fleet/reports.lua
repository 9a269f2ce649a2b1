-- Takes a replica's reports on its selections. One that is older than what is known is dropped,
-- so a replica with a stale watch undoes nothing.
--
-- A report has a name and, once the selection has been listed:
--   version, pods  the resourceVersion, and the pods at that moment as JSON text
--   outdates       the newest version that the replica had heard of before it began its list
--include lib/fleet/pods
--export take_reports

-- Address -> pod_seen, for the selection's records that know of a later version than the report.
local function records_ahead_of(report)
  local ahead = {}
  for _, address in ipairs(redis.call('ZRANGE', key('backends'), 0, -1)) do
    local is_pod, selection, seen = unpack(
      redis.call('HMGET', key('backend', address), 'by_kubernetes', 'pod_selection', 'pod_seen'))
    if is_pod == '1' and selection == report.name and is_older(report.version, seen) then
      ahead[address] = seen
    end
  end
  return ahead
end

local function store(report)
  local selection = { version = report.version, pods = report.pods }
  redis.call('HSET', key('selections'), report.name, cjson.encode(selection))
end

-- Returns the newest version known afterwards, and whether the pods may have changed.
local function take_report(report)
  local stored = read_selection(report.name) or { version = '' }
  if stored.pods == report.pods and not is_older(report.version, stored.version) then
    store(report)
    return report.version, false
  end

  local newest, ahead = stored.version, records_ahead_of(report)
  for _, seen in pairs(ahead) do
    newest = is_older(newest, seen) and seen or newest
  end
  -- A list that began later and yet has a lower version comes from a restored or rebuilt cluster.
  if is_older(report.version, newest) and report.outdates ~= newest then
    return newest, false
  end
  for address in pairs(ahead) do
    redis.call('HSET', key('backend', address), 'pod_seen', report.version)
    redis.call('ZADD', key('backends'), next_version(), address)
  end
  store(report)
  return report.version, true
end

-- Returns the newest version known of each selection, in the order of `reports`.
local function take_reports(reports)
  local newest, has_news = {}, false
  for i, report in ipairs(reports) do
    redis.call('SADD', key('declared', replica), report.name)
    local version, is_news = '', false
    if report.pods then
      version, is_news = take_report(report)
    end
    newest[i], has_news = version, has_news or is_news
  end
  if has_news then
    follow_selections() -- retiring is left to the heartbeat
  end
  return newest
end
