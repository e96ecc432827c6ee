"""The Lua that Redis runs for the ledger. A script runs alone, but one that fails halfway is not rolled back."""

from sseproxy.storage.ledger.interface import HOLD_SECONDS, MAX_PROBES, MINUTE, VERSION

# A period's totals or meters are one hash, whose fields and values are JSON arrays.
_ADD = """
local function add(series, period, field, amounts)
    local hash = 'sseproxy:' .. series .. ':' .. period
    local old = cjson.decode(redis.call('HGET', hash, field) or '[]')
    for i, amount in ipairs(amounts) do amounts[i] = string.format('%.17g', amount + (old[i] or 0)) end
    redis.call('SADD', 'sseproxy:' .. series, period)
    redis.call('HSET', hash, field, '[' .. table.concat(amounts, ',') .. ']')
end
"""

# A meter's holds are one hash: for each writer, its amount and when that lapses, by the server's clock.
_HOLD = f"""
local writer, now = ARGV[1], tonumber(redis.call('TIME')[1])
local function holds_on(period, field) return 'sseproxy:holds:' .. period .. ':' .. field end
local function hold(period, field, amount)
    local holds = holds_on(period, field)
    if amount == 0 then return redis.call('HDEL', holds, writer) end
    redis.call('HSET', holds, writer, cjson.encode({{amount, now + {HOLD_SECONDS}}}))
    redis.call('EXPIRE', holds, {HOLD_SECONDS:.0f})
end
"""

# Each writer notes how many steps of its last batch are done. So a batch that is sent again, after a lost reply or
# a command that failed, goes on from there: nothing is stored twice, and nothing is left out.
# A ledger that began in format 1 keeps that number. Format 2 only adds keys, so older machines can go on writing.
APPEND = f"""{_ADD}{_HOLD}
local progress, digest, rows, sums = 'sseproxy:writer:' .. writer, ARGV[2], cjson.decode(ARGV[3]), cjson.decode(ARGV[4])
local last = cjson.decode(redis.call('GET', progress) or '[]')
local done = last[1] == digest and last[2] or 0
local function note() redis.call('SET', progress, cjson.encode({{digest, done}}), 'EX', 604800) end
note()
local ok, problem = pcall(function()
    redis.call('SETNX', 'sseproxy:version', {VERSION})
    for step = done + 1, #rows + #sums do
        if step <= #rows then
            redis.call('XADD', 'sseproxy:requests', '*', 'row', rows[step])
        else
            add(unpack(sums[step - #rows]))
        end
        done = step
    end
end)
note()
if not ok then return redis.error_reply(type(problem) == 'table' and problem.err or problem) end
for _, each in ipairs(cjson.decode(ARGV[5])) do hold(unpack(each)) end
"""

_STANDING = f"""{_HOLD}
local function standing(period, field)
    local spent, held = cjson.decode(redis.call('HGET', 'sseproxy:meters:' .. period, field) or '[0]')[1], 0
    local holds = redis.call('HGETALL', holds_on(period, field))
    for i = 1, #holds, 2 do
        local amount, lapses = unpack(cjson.decode(holds[i + 1]))
        if lapses <= now then
            redis.call('HDEL', holds_on(period, field), holds[i])
        elseif holds[i] ~= writer then
            held = held + amount
        end
    end
    return spent, held
end
"""

RESERVE = f"""{_STANDING}
local claims = cjson.decode(ARGV[2])
for _, claim in ipairs(claims) do
    local period, field, _, room = unpack(claim)
    local spent, held = standing(period, field)
    if spent + held >= room then return 0 end
end
for _, claim in ipairs(claims) do hold(unpack(claim)) end
return 1
"""

# The list holds the times of a key's latest admissions, newest first, by the server's clock.
ADMIT = f"""{_STANDING}
local function admit(admissions, last)
    local clock = redis.call('TIME')
    local at = clock[1] + clock[2] / 1e6
    local age = at - (redis.call('LINDEX', admissions, last) or 0)
    if math.abs(age) < {MINUTE} then return {MINUTE} - age end
    redis.call('LPUSH', admissions, at)
    while at - redis.call('LINDEX', admissions, -1) > {MINUTE} do redis.call('RPOP', admissions) end
    redis.call('EXPIRE', admissions, {MINUTE:.0f})
    return 0
end
local found, counts = {{}}, ARGV[4] ~= '-1'
for i, meter in ipairs(cjson.decode(ARGV[2])) do
    local period, field, room = unpack(meter)
    local spent, held = standing(period, field)
    found[i] = string.format('[%.17g,%.17g]', spent, held)
    counts = counts and spent < room
end
local wait = counts and admit('sseproxy:admissions:' .. ARGV[3], ARGV[4]) or 0
return '[' .. wait .. ',[' .. table.concat(found, ',') .. ']]'
"""

AMEND = """
if (redis.call('HGET', 'sseproxy:notes', ARGV[1]) or '') ~= ARGV[2] then return 0 end
redis.call('HSET', 'sseproxy:notes', ARGV[1], ARGV[3])
return 1
"""

# One text is read many times faster than a reply of thousands of parts.
BALANCES = """
local found = {}
for i, meter in ipairs(cjson.decode(ARGV[1])) do
    found[i] = redis.call('HGET', 'sseproxy:meters:' .. meter[1], meter[2]) or '[0]'
end
return '[' .. table.concat(found, ',') .. ']'
"""
SCAN_HASH = """
local cursor, found = unpack(redis.call('HSCAN', ARGV[1], ARGV[2], 'COUNT', 5000))
return {cursor, '[' .. table.concat(found, ',') .. ']'}
"""

# The index is one sorted set. Each member is a mark and then a position, both of fixed width.
INDEX = f"""{_ADD}
if (redis.call('GET', 'sseproxy:indexed') or '0') ~= ARGV[1] then return 0 end
for _, member in ipairs(cjson.decode(ARGV[3])) do redis.call('ZADD', 'sseproxy:marks', 0, member) end
redis.call('SET', 'sseproxy:indexed', ARGV[2])
for _, sum in ipairs(cjson.decode(ARGV[4])) do add(unpack(sum)) end
return 1
"""
MARKED = f"""
local marks, count, before = cjson.decode(ARGV[1]), tonumber(ARGV[2]), ARGV[3]
local index, sizes, found = 'sseproxy:marks', {{}}, {{}}
for _, mark in ipairs(marks) do sizes[mark] = redis.call('ZLEXCOUNT', index, '[' .. mark, '(' .. mark .. before) end
table.sort(marks, function(a, b) return sizes[a] < sizes[b] end)
local rarest = table.remove(marks, 1)
local limit = #marks == 0 and count or math.ceil({MAX_PROBES} / 2 / #marks)
local members = redis.call('ZREVRANGEBYLEX', index, '(' .. rarest .. before, '[' .. rarest, 'LIMIT', 0, limit)
local position
for _, member in ipairs(members) do
    position = member:sub(#rarest + 1)
    local matches = true
    for _, mark in ipairs(marks) do matches = matches and redis.call('ZSCORE', index, mark .. position) end
    if matches then found[#found + 1] = position end
    if #found == count then return {{found, position}} end
end
return {{found, #members == limit and position or '0'}}
"""
