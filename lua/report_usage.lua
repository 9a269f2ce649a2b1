-- Adds a replica's report to the tenants' usage, once however often it comes, and returns what
-- has changed.
--
-- Input:  number, rows  optional: the report, as [tenant, model, counter -> count]
--         after, count  optional: the latest change that the caller knows, and how many to return
-- Result: {the latest change that it knows then, [usage_of a tenant], [{replica, number, time}]}
--include lib/fence
--include lib/usage

local MAX_FIELDS = 500 -- of a tenant: five counters for a hundred models

local function add(tenant, model, counts)
  local name = key('usage', tenant)
  if redis.call('HLEN', name) >= MAX_FIELDS and redis.call('HEXISTS', name, 'requests ' .. model) == 0 then
    model = '(other)'
  end
  list_tenant(tenant, math.floor(microseconds() / 1e6))
  for counter, count in pairs(counts) do
    redis.call('HINCRBY', name, counter .. ' ' .. model, whole(count))
  end
  note_change(tenant)
end

local reports, number = read_reports(), input.number or 0
for _, row in ipairs(number > (reports[replica] or { 0 })[1] and input.rows or {}) do
  add(unpack(row))
end
write_report(reports, replica, number, now())

local known, tenants, listed = input.after or latest_change(), {}, {}
local changes = redis.call('ZRANGEBYSCORE', key('usage-changes'), '(' .. whole(known), '+inf', 'WITHSCORES', 'LIMIT', 0, input.count or 0)
for i = 1, #changes, 2 do
  tenants[#tenants + 1], known = usage_of(changes[i]), tonumber(changes[i + 1])
end
for id, report in pairs(reports) do
  listed[#listed + 1] = { id, report[1], report[2] }
end
return { known, tenants, listed }
